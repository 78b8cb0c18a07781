"""A cluster in simulated time: the real router and schedulers, with measured costs in place of devices."""
