"""What each step computes, decided in integers. Nothing here imports torch."""
