"""The behaviours that a worker can take."""

from baton.decode_worker.behaviour import DecodeBehaviour
from baton.prefill_worker.behaviour import PrefillBehaviour
from baton.worker.behaviour import Behaviours

BEHAVIOURS: Behaviours = {"prefill": PrefillBehaviour, "decode": DecodeBehaviour}
