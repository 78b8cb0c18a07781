"""The tier in a folder. The workers that share it take no locks: each sees the same files, and evicts by one rule."""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

from baton.cache.hashing import HASH_BYTES
from baton.cache.spec import CacheSpec
from baton.config.schema import CacheConfig
from baton.errors import ConfigError
from baton.kv_transfer.staging import Rows
from baton.kv_transfer.tiers import pack_file
from baton.kv_transfer.tiers.tier import DamagedError, Pack, Threads, Tier

_FILE_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}\.(kv|part)")
_SECTOR_BYTES = 4096
_RESCAN_INTERVAL_S = 300
_LISTING_PAUSE = 10  # times as long as the last listing took, so that a busy folder does not keep the keeper busy
_TOUCH_AFTER = 1 / 16  # of the oldest pack's age: a pack that was used more recently is far from eviction anyway


def open_folder(settings: CacheConfig) -> Path:
    """The part of `cache.disk_path` that is Baton's."""
    root = Path(settings.disk_path).expanduser().absolute() / f"baton-kv-{pack_file.VERSION}"
    try:
        root.parent.mkdir(0o700, parents=True, exist_ok=True)
        root.mkdir(0o700, exist_ok=True)
        status = root.lstat()
        if status.st_uid == os.geteuid() and status.st_mode & 0o077:
            root.chmod(0o700)
    except OSError as error:
        raise ConfigError(f"cache.disk_path: cannot make {root}: {error.strerror}") from error
    if status.st_uid != os.geteuid():  # its owner could plant blocks, whose checksums anyone can compute
        raise ConfigError(f"cache.disk_path: {root} belongs to another user; all workers must run as one")
    return root


class DiskTier(Tier):
    """Files go in a folder for the minute in which they were written, so that the new ones are quick to find.

    A file's modification time is its last use. Files of other models count towards the size, and are evicted alike.
    """

    def __init__(self, root: Path, spec: CacheSpec, namespace: bytes, settings: CacheConfig, threads: Threads) -> None:
        super().__init__("disk", spec, namespace, int(settings.disk_gb * 1e9), threads)
        self._root = root
        self._ttl_s = settings.disk_ttl_h * 3600
        self._files: dict[str, dict[str, int]] = {}  # by minute and name: the pack's number
        self._unscanned: list[str] = []
        self._scanned_at = self._listed_at = threads.clock()
        self._listing_s = 0.0
        self._deleted_bytes = 0
        self._upkeep_error: OSError | None = None  # the latest

    def open(self) -> Future[None]:
        """Read the header of every file."""
        return self._threads.keeper(self._open)

    def _open(self) -> None:
        self._scan_all()
        self._keep_up()

    def _keep_up(self) -> None:
        if abs((now := self._threads.clock()) - self._listed_at) >= _LISTING_PAUSE * self._listing_s:
            self._list_new_files(now)
        with self._counting_errors():
            self.store = self.store or self._identify()
        super()._keep_up()
        self._make_room(0, unused_since=now - self._ttl_s)

    @contextmanager
    def _counting_errors(self) -> Iterator[None]:
        """A file or folder that fails must not stop the upkeep of the others, which also precedes every write."""
        try:
            yield
        except OSError as error:
            self._upkeep_error = error
            self.count_failure("upkeep_failed", error)

    def _list_new_files(self, now: float) -> None:
        if not self._unscanned and abs(now - self._scanned_at) > _RESCAN_INTERVAL_S:
            # For files that were deleted by hand, or written by a worker whose clock is off.
            self._unscanned, self._scanned_at = self._minutes(), now
        recent = map(str, range(int(min(self._listed_at, now)) // 60 - 1, int(now) // 60 + 2))
        for minute in (*recent, *self._unscanned[-4:]):
            self._scan(minute)
        del self._unscanned[-4:]
        self._listed_at, self._listing_s = now, min(self._threads.clock() - now, 0.1)

    def _identify(self) -> str:
        """The folder's name in the cluster is that of an empty file. Of several, the lowest counts."""
        if not any(self._root.glob("id-*")):
            (self._root / f"id-{secrets.token_hex(8)}").touch(0o600)
        return min(path.name for path in self._root.glob("id-*"))

    def _minutes(self) -> list[str]:
        return sorted({*self._files, *filter(str.isdecimal, _names_in(self._root))})

    def _scan_all(self) -> None:
        for minute in reversed(self._minutes()):
            self._scan(minute)

    def _scan(self, minute: str) -> None:
        with self._counting_errors():
            names, known = _names_in(self._root / minute), self._files.get(minute, {})
            if not names and not known:
                self._remove_if_empty(minute)
            for name in sorted(known.keys() - names):
                self._forget(known[name])
            for name in filter(_FILE_NAME.fullmatch, sorted(names - known.keys())):
                with self._counting_errors(), suppress(FileNotFoundError):
                    self._add(self._describe(f"{self._root}/{minute}/{name}"))

    def _remove_if_empty(self, minute: str) -> None:
        if int(minute) < self._threads.clock() // 60 - 1:  # no worker writes there any more
            with suppress(OSError):
                (self._root / minute).rmdir()

    def _describe(self, path: str) -> Pack:
        """A file that is of no use here gives a pack without blocks."""
        status = os.lstat(path)
        pack = Pack("", b"", b"", _on_disk(status.st_size), min(status.st_mtime, self._threads.clock()), path)
        if self._is_own(path) and path.endswith(".kv") and status.st_uid == os.geteuid():
            try:
                header = pack_file.read_header(path, status.st_size)
                if (header.namespace, header.block_bytes) != (self._namespace, self.block_bytes.get(header.group)):
                    raise DamagedError(f"{path} is not what its name says")
                pack.group, pack.hashes, pack.checksums = header.group, header.hashes, header.checksums
            except FileNotFoundError:
                raise
            except (DamagedError, OSError) as error:
                self.count_failure("damaged", error)
        return pack

    def _is_own(self, path: str) -> bool:
        return os.path.basename(path).startswith(self._namespace.hex())

    def _store(self, group: str, hashes: bytes, checksums: bytes, rows: Rows) -> None:
        header = pack_file.Header(self._namespace, group, rows.shape[1], hashes, checksums)
        size, now = _on_disk(header.file_bytes), self._threads.clock()
        if size > self.capacity:
            raise OSError(errno.EFBIG, "a block is larger than cache.disk_gb")
        self._make_room(size)
        try:
            path = self._write_file(header, rows, now)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._packs:
                raise
            self.count_failure("disk_full", error)  # the disk has less room than cache.disk_gb
            self._free(size)
            path = self._write_file(header, rows, now)
        self._add(Pack(group, hashes, checksums, size, now, path))

    def _free(self, size: int) -> None:
        """The oldest packs may free nothing, since another worker may have deleted them already."""
        goal = self._deleted_bytes + size
        while self._packs and self._deleted_bytes < goal:
            self._make_room(self.capacity - self._used_bytes + 1)

    def _write_file(self, header: pack_file.Header, rows: Rows, now: float) -> str:
        folder = self._root / str(int(now) // 60)
        stem = f"{folder}/{self._namespace.hex()}-{secrets.token_hex(8)}"
        try:
            for each in (self._root, folder):
                each.mkdir(0o700, exist_ok=True)
            pack_file.write(f"{stem}.part", header, rows)
            os.utime(f"{stem}.part", (now, now))
            os.rename(f"{stem}.part", f"{stem}.kv")
        except OSError:
            with suppress(OSError):
                os.unlink(f"{stem}.part")
            raise
        return f"{stem}.kv"

    def _load(self, pack: Pack, first: int, rows: Rows) -> None:
        try:
            pack_file.read_rows(pack.content, len(pack.hashes) // HASH_BYTES, first, rows)
        except FileNotFoundError:
            self._scanned_at = 0  # others may have gone with it
            raise

    def _touch(self, pack: Pack) -> None:
        now = self._threads.clock()
        if now - pack.used >= _TOUCH_AFTER * (now - self._by_age[0][0]):
            pack.used = now
            with self._counting_errors(), suppress(FileNotFoundError):
                os.utime(pack.content, (now, now))

    def _last_use(self, pack: Pack) -> float:
        """By any worker. A time in the future would keep a file for ever, so it counts for nothing."""
        with suppress(OSError):
            if pack.used < (modified := os.lstat(pack.content).st_mtime) <= self._threads.clock() + 60:
                pack.used = modified
        return pack.used

    def _add(self, pack: Pack) -> int:
        _, minute, name = pack.content.rsplit("/", 2)
        number = self._files.setdefault(minute, {})[name] = super()._add(pack)
        return number

    def _forget(self, number: int) -> Pack:
        pack = super()._forget(number)
        _, minute, name = pack.content.rsplit("/", 2)
        del self._files[minute][name]
        if not self._files[minute]:
            del self._files[minute]
            self._remove_if_empty(minute)
        return pack

    def _evict(self, number: int) -> None:
        with self._counting_errors(), suppress(FileNotFoundError):
            os.unlink(self._packs[number].content)
            self._deleted_bytes += self._packs[number].size
        self._forget(number)

    def _flush(self) -> None:
        """Only this model's files: another cluster may share the folder."""
        self._upkeep_error = None
        self._scan_all()
        for number in [number for number, pack in self._packs.items() if self._is_own(pack.content)]:
            self._evict(number)
        if self._upkeep_error:
            raise self._upkeep_error


def _names_in(folder: Path) -> set[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return set(os.listdir(folder))
    return set()


def _on_disk(size: int) -> int:
    return -(-size // _SECTOR_BYTES) * _SECTOR_BYTES
