"""Packed weights on disk, so that only a model's first load reads, rounds and repacks its matrices."""

import fcntl
import hashlib
import importlib.util
import logging
import math
import shutil
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import torch

from foredraft.checkpoints.packed_file import PackedFile, PackedWriter
from foredraft.checkpoints.remembered import remembered
from foredraft.checkpoints.weights import Weights
from foredraft.core import cache_entries
from foredraft.core.cache_entries import LIMIT_VARIABLE, CacheEntry, Kind, digest, listed_entries
from foredraft.core.files import cache_folder, remove_unfinished, stamps
from foredraft.core.memory import format_bytes
from foredraft.core.read_ahead import PACKED_FILE
from foredraft.layers.outline import Shapes
from foredraft.layers.packing import UNCACHED, Packed, Packing, WeightAt
from foredraft.ops.formats import Format
from foredraft.ops.protocol import Ops
from foredraft.ops.weight import Weight
from foredraft.ranks.group import ALONE, Group

_log = logging.getLogger(__name__)

LEAST_BYTES = 64 << 20
"""Fewer are packed in less time than a look into the cache takes."""

_PLAIN_SHARE = 1 / 4  # of the limit, for weights that are only rearranged: they gain the least from a copy
_SPARE_DISK_BYTES = 10 * 10**9  # or a tenth of a smaller disk
_HASHED_BYTES = 64 << 20
_DECIDING_ROOMS = ("cache", "checkpoints", "drafters", "layers", "models", "ops", "target")


class PackedCache:
    def __init__(
        self,
        ops: Ops,
        weights: Weights,
        shapes: Shapes,
        formats: Mapping[str, Format],
        group: Group = ALONE,
        *,
        recipe: object = None,
    ) -> None:
        """`formats` are those that the tensors of `shapes` are kept in. `recipe` is all else that decides the bytes."""
        self.kept_as: str | None = None  # the entry's digest: from `packing`'s start if it was there, or else its end
        self._weights = weights
        self._group = group
        self._layout = _layout(ops)
        sizes = {name: math.prod(shape) * formats[name].bytes_per_weight for name, shape in shapes.items()}
        self._num_bytes = round(sum(sizes.values()) / group.size)
        matrices = [name for name, shape in shapes.items() if len(shape) > 1]
        self._is_plain = not any(formats[name].is_quantised for name in matrices)
        self._is_rounded = any(
            formats[name].is_roundable and formats[name] is not weights.stored_format(name).widened for name in matrices
        )
        by_name = [(name, shapes[name], str(formats[name])) for name in sorted(shapes)]
        self._recipe = [by_name, self._layout, group.rank, group.size, recipe]
        self._detail = _detail(sizes, formats, group)

    @contextmanager
    def packing(self) -> Iterator[Packing]:
        """For the loaders of one load. What it packs is kept only if the block ends well."""
        with ExitStack() as stack:
            try:
                packing = self._begun(stack) if self._is_wanted() else UNCACHED
            except OSError as error:
                self._warn(error)
                packing = UNCACHED
            yield packing
            try:
                stack.close()
            except OSError as error:
                self._warn(error)

    def _is_wanted(self) -> bool:
        """A backend without panels takes weights as they are stored, so only rounding can be spared it."""
        limit = cache_entries.limit_bytes()
        if not limit or self._num_bytes < LEAST_BYTES or not (self._layout or self._is_rounded):
            return False
        if self._is_plain:
            return self._num_bytes * self._group.size <= _PLAIN_SHARE * limit
        if self._num_bytes * self._group.size > limit:
            self._note(f"raise {LIMIT_VARIABLE}")
            return False
        return True

    def _begun(self, stack: ExitStack) -> Packing:
        folder = cache_folder() / Kind.WEIGHTS.value
        folder.mkdir(parents=True, exist_ok=True)  # before a hash is paid for that could not be remembered
        files, checkpoint = self._weights.files, self._weights.checkpoint
        before = stamps(files)
        content = remembered(["content", before], partial(_content_hash, files), checkpoint.name)
        settings = checkpoint.config, self._weights.quantisation  # the latter may come from a file of its own
        key = [content, digest(repr(settings)), self._recipe, code_hash()]
        entry = CacheEntry(Kind.WEIGHTS, key, checkpoint.name, self._detail)
        if entry.use():
            with suppress(OSError):
                file = PackedFile(entry.path / PACKED_FILE, resident=self._layout is not None)
                stack.callback(file.close)
                self.kept_as = entry.path.name
                return _Recalling(entry, file)
        writer = stack.enter_context(self._writing(entry, before))
        return _Keeping(entry, writer) if writer else UNCACHED

    @contextmanager
    def _writing(self, entry: CacheEntry, before: object) -> Iterator[PackedWriter | None]:
        """Yields nothing if there is no room, or if another process is writing the same."""
        place = self._place()
        for other in listed_entries():
            if other.path != entry.path and (other.path / place).exists():
                with suppress(OSError):
                    other.remove()
        if not self._find_room():
            yield None
            return
        with (entry.create() / place).open("ab") as lock:
            if not _is_first(lock.fileno()):
                yield None
                return
            for left in entry.path.glob(f".{PACKED_FILE}.*.partial"):
                remove_unfinished(left)
            with entry.writing(PACKED_FILE) as temporary, temporary.open("wb", buffering=0) as file:
                writer = PackedWriter(file)
                yield writer
                if stamps(self._weights.files) != before:
                    raise OSError("the model's files changed while they were read")
                writer.finish()
        self.kept_as = entry.path.name

    def _place(self) -> str:
        """Marks the entries that new weights in these files, or a new version of ours, make useless.

        Containers that share a cache mount different folders at one path, so a folder counts by its inode too.
        """
        files = [path.absolute() for path in self._weights.files]
        return "for-" + digest([[(str(path), path.parent.stat().st_ino) for path in files], self._recipe])

    def _find_room(self) -> bool:
        disk = shutil.disk_usage(cache_folder())
        if disk.free - self._num_bytes * self._group.size < min(_SPARE_DISK_BYTES, disk.total // 10):
            self._note("their disk is nearly full, so free some of it or set FOREDRAFT_CACHE")
            return False
        if not cache_entries.make_room(self._num_bytes):
            self._note(f"models in use fill the cache, so raise {LIMIT_VARIABLE}")
            return False
        return True

    def _note(self, advice: str) -> None:
        if not self._group.rank:
            size = format_bytes(self._num_bytes * self._group.size)
            _log.info("%s of packed weights are not kept for the next start; %s", size, advice)

    def _warn(self, error: OSError) -> None:
        if not self._group.rank:
            _log.warning("the packed weights cannot be kept for the next start (%s); set FOREDRAFT_CACHE", error)


class _Recalling(Packing):
    def __init__(self, entry: CacheEntry, file: PackedFile) -> None:
        self._entry = entry
        self._file = file

    def packed(self, ops: Ops, key: object, weight: WeightAt, pack: Callable[..., Packed]) -> Packed:
        item = None
        with suppress(OSError):
            item = self._file.item(digest([key, _layout(ops)]))
        if item is None:
            return pack(weight)
        options = {"filled": [each.numpy() for each in item.panels]} if item.panels else {}
        return _holding(self._entry, pack(item.weights.__getitem__, **options))


class _Keeping(Packing):
    def __init__(self, entry: CacheEntry, writer: PackedWriter) -> None:
        self._entry = entry
        self._writer = writer

    def packed(self, ops: Ops, key: object, weight: WeightAt, pack: Callable[..., Packed]) -> Packed:
        layout = _layout(ops)
        noted: dict[int, object] = {}

        def noting(number: int) -> Weight:
            found = weight(number)
            if number not in noted:
                noted[number] = self._writer.weight(found, with_numbers=layout is None)
            return found

        packed = pack(noting)
        panels = list(map(torch.from_numpy, packed.panel_bytes())) if layout else []  # type: ignore[attr-defined]
        self._writer.add(digest([key, layout]), [noted[number] for number in range(len(noted))], panels)
        return _holding(self._entry, packed)


def _holding(entry: CacheEntry, packed: Packed) -> Packed:
    """The entry lives, and so counts as in use, for as long as anything that came from it."""
    weakref.finalize(packed, id, entry)
    return packed


def _layout(ops: Ops) -> str | None:
    """Of the backend's panels. Only the native kernels have them."""
    return getattr(ops, "layout", None)


def _detail(sizes: Mapping[str, float], formats: Mapping[str, Format], group: Group) -> str:
    """The format that takes the most bytes."""
    totals = Counter[Format]()
    for name, size in sizes.items():
        totals[formats[name]] += round(size)
    ((most, _),) = totals.most_common(1)
    return str(most) if group.size == 1 else f"{most}, rank {group.rank + 1} of {group.size}"


def _is_first(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # some file systems have no locks
    return True


def _content_hash(files: Sequence[Path]) -> str:
    """So that a copied, moved or touched model finds its entry, as does one in a container's image."""

    def of_piece(piece: tuple[Path, int]) -> str:
        path, offset = piece
        hashed = hashlib.sha256()
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            for _ in range(_HASHED_BYTES >> 20):
                hashed.update(file.read(1 << 20))
        return hashed.hexdigest()

    pieces = [(path, offset) for path in files for offset in range(0, path.stat().st_size, _HASHED_BYTES)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return digest(list(pool.map(of_piece, pieces)))


@cache
def code_hash() -> str:
    """Of all that reads, rounds and packs. It is the file's version too, and one that nobody can forget to raise."""
    hashed = hashlib.sha256()
    for room in _DECIDING_ROOMS:
        for path in sorted((Path(__file__).parents[1] / room).rglob("*.py")):
            hashed.update(path.read_bytes())
    kernels = importlib.util.find_spec("foredraft.ops._native")  # an editable install keeps them apart from the source
    if kernels and kernels.origin:
        hashed.update(Path(kernels.origin).read_bytes())
    return hashed.hexdigest()
