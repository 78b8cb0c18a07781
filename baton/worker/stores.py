"""Opens the host memory and the folder that a worker's settings ask for."""

import logging
from concurrent.futures import wait

import psutil

from baton import messages as m
from baton.config.schema import Config
from baton.host_memory import host_bytes
from baton.kv_transfer.tiers.disk import DiskTier, open_folder
from baton.kv_transfer.tiers.host import HostTier
from baton.kv_transfer.tiers.namespace import namespace_of
from baton.kv_transfer.tiers.threads import start_threads
from baton.models.registry import LoadedModel
from baton.worker.tiers import Stores

logger = logging.getLogger(__name__)
_MACHINE_SHARE = 1 / 32  # for each rank, so a quarter for a machine of eight GPUs
_CONTAINER_SHARE = 1 / 8
_OPEN_WAIT_S = 10.0


def open_stores(identity: m.Identity, loaded: LoadedModel, config: Config) -> Stores:
    settings, worker, spec = config.cache, config.worker(identity.role), loaded.model.cache_spec
    host = disk = None
    if settings.host_gb is None:
        size = _MACHINE_SHARE * psutil.virtual_memory().total * worker.ranks_per_node
        size = min(size, _CONTAINER_SHARE * host_bytes())
        size /= worker.ranks_per_node if worker.attention_dp else 1
    else:
        size = settings.host_gb * 1e9 / worker.caches
    if size:
        host = HostTier(identity.id, spec, int(size), start_threads("host"))
    if settings.disk_path:
        root = open_folder(settings)
        disk = DiskTier(root, spec, namespace_of(loaded, root), settings, start_threads("disk"))
        if not wait([disk.open()], _OPEN_WAIT_S).done:
            logger.warning("%s is still being read; until that ends, the older blocks in it are misses", root)
    for tier in (each for each in (host, disk) if each and not all(map(each.most_in_a_pack, each.block_bytes))):
        logger.warning("cache.%s_gb is too small for one block, so nothing can be restored from there", tier.name)
    return Stores(host, disk)
