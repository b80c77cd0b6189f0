"""While an engine has no requests, the bundled drafter is fitted to its target, and a drafter learns from replies."""

import logging
import shutil
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from foredraft.adapt.fitting import Fitted, fit, fitted_config, require_fitting_memory
from foredraft.adapt.keeping import took
from foredraft.adapt.pieces import Pieces, in_background, within
from foredraft.adapt.polishing import polish
from foredraft.adapt.reading import Reading
from foredraft.adapt.samples import load_group, read_note, save_groups
from foredraft.adapt.saving import save_drafter
from foredraft.adapt.source import is_source
from foredraft.adapt.tuning import Tuning
from foredraft.checkpoints.lora.opening import open_target
from foredraft.core.batch import PAGE_SIZE
from foredraft.core.cache_entries import digest
from foredraft.core.errors import CheckpointError, ForedraftError, RankError, TrainingError
from foredraft.core.files import stamps
from foredraft.core.memory import available_bytes, format_bytes, trim_heap
from foredraft.drafters import selection
from foredraft.drafters.dspark import DSparkSpec
from foredraft.drafters.selection import Origin, select_drafters
from foredraft.drafters.shelf import Shelf
from foredraft.engine.loading import Loaded
from foredraft.engine.reply import Reply
from foredraft.engine.step import Outcome, TargetPass, Witness
from foredraft.ops.device import HOST
from foredraft.ops.formats import Format

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0  # before the first piece, so that a client's next request seldom meets one
_SECONDS_BETWEEN_LOOKS = 30.0  # while another process fits for the same model
_MOST_FORGOTTEN_TOKENS = 4096  # of the prefix cache, which a swap empties, unless its users seem to have left
_SECONDS_UNTIL_LEFT = 300.0
_WEIGHTS_BY_ROWS = 2.5e10  # that a thread multiplies in about a fifth of a second
_FEWEST_ROWS, _MOST_ROWS = 16, 256
_NOTED_PERCENT = 20
_MOST_POLISHING_SECONDS = 900
_LEAST_FREE_BYTES = 500_000_000  # over what the KV cache grows by from one check to the next
_SECONDS_BETWEEN_CHECKS = 1.0
_TUNING_ENDS = "nothing more is learned while idle, until the next start"


class IdleWork:
    """It makes the engine, which needs room for the drafter that is to come. Nothing else is done before it idles."""

    def __init__(self, loaded: Loaded, cache_share: float, tell: Callable[[str], None]) -> None:
        """`tell` gets the progress."""
        self.drafter_name = loaded.drafter_name
        self._loaded = loaded
        self._tell = tell
        self._pieces: Generator[float | None, None, None] | None = None  # of the fit
        self._is_making = False  # a fit that only waits holds little memory
        self._tuning: Tuning | None = None
        self._waited_seconds = 0.0  # since the engine was last wanted
        self._look: Callable[[float], bool] = lambda seconds: False
        self._was_wanted = False
        self._next_check: float | None = None  # of the free memory, while work is under way
        is_on = loaded.config.works_while_idle
        if is_on and _is_makeshift(loaded):
            self._config = fitted_config(loaded)
            self._spec = DSparkSpec.read(self._config, loaded.target.spec)
            self._pieces = self._fit()
            if not any(drafter.taps for drafter in loaded.drafters):  # else it takes the bundled one's room
                loaded = replace(loaded, reserved=[self._spec.stack.cache_shape(Format.BF16)])
        self.engine = loaded.engine(cache_share)
        if is_on and not self._pieces:
            self._begin_tuning()

    @property
    def is_done(self) -> bool:
        """Until more replies have been served."""
        return not (self._pieces or (self._tuning and self._tuning.is_due))

    def work(self, is_wanted: Callable[[float], bool]) -> bool:
        """Until the engine is wanted, which it returns, or all is done. `is_wanted` may wait for so many seconds."""
        self._look = is_wanted
        self._was_wanted = False
        self._waited_seconds = 0
        pause = _QUIET_SECONDS
        while not self.is_done:
            if self._is_wanted(pause):
                self.spare_memory()
                return True
            self._waited_seconds += pause
            self._next_check = time.monotonic()
            pause = self._advance_fit(self._pieces) if self._pieces else self._advance_tuning()
        self._next_check = None
        trim_heap()
        return self._was_wanted

    def spare_memory(self) -> None:
        """Between steps. Interrupted work holds memory that the KV cache counts on, and goes if that runs low."""
        if self._next_check is None or (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + _SECONDS_BETWEEN_CHECKS
        if (free := available_bytes()) >= _LEAST_FREE_BYTES:
            return
        self._next_check = None
        if self._pieces and self._is_making:
            self._pieces.close()
            self._pieces = self._fit()
        elif not (self._tuning and self._tuning.drop_round()):
            return
        trim_heap()
        _log.warning("only %s of memory was free, so the idle work under way begins again later", format_bytes(free))

    def _is_wanted(self, seconds: float = 0) -> bool:
        """A look may take a message from the inbox, so its answer is remembered."""
        self._was_wanted = self._was_wanted or self._look(seconds)
        return self._was_wanted

    def _advance_fit(self, pieces: Iterator[float | None]) -> float:
        with _surviving("no drafter was fitted, and the next start tries again"), suppress(StopIteration):
            return next(pieces) or 0
        self._pieces = None
        self._begin_tuning()
        return 0

    def _begin_tuning(self) -> None:
        with _surviving(_TUNING_ENDS):
            if not (tuning := Tuning.of(self.engine, self._tell, self._is_wanted)):
                return
            if self._loaded.config.keep_learned:
                tuning.keep()
            self._tuning = tuning
            self.engine.witness = _Harmless(tuning.capture, self._end_tuning)

    def _advance_tuning(self) -> float:
        assert self._tuning is not None
        with _surviving(_TUNING_ENDS):
            self._tuning.advance()
            return 0
        self._end_tuning()
        return 0

    def _end_tuning(self) -> None:
        """The weights that have won stay in use."""
        if self._tuning:
            self._tuning.drop_round()
        self._tuning = self.engine.witness = None

    def _fit(self) -> Generator[float | None, None, None]:
        """After each piece it yields the seconds to wait, if any."""
        shelf = Shelf.of(self._loaded.target, self._loaded.tokenizer)
        if self._loaded.selected and self._loaded.selected.features and is_source(shelf.fingerprint):
            return
        yield None
        with (shelf.create() / "fitting.lock").open("w") as lock:
            while not took(lock.fileno()):
                yield _SECONDS_BETWEEN_LOOKS
            if not (found := self._find(shelf)):
                self._is_making = True
                try:
                    yield from self._make(shelf.path / "passages", shelf.fitted)
                finally:
                    self._is_making = False
            shutil.rmtree(shelf.path / "passages", ignore_errors=True)
        yield None
        if self._is_cache_missed():
            self._tell(
                f"a drafter is fitted, and takes over after {_SECONDS_UNTIL_LEFT / 60:g} minutes without requests"
            )
        while self._is_cache_missed():
            yield _SECONDS_UNTIL_LEFT - self._waited_seconds
        self._swap(found or self._load(shelf))

    def _is_cache_missed(self) -> bool:
        """An agent pauses while its tools run, and would then wait minutes for its conversation to be read again."""
        num_cached = self.engine.scheduler.pages.num_idle * PAGE_SIZE
        return num_cached > _MOST_FORGOTTEN_TOKENS and self._waited_seconds < _SECONDS_UNTIL_LEFT

    def _make(self, states: Path, folder: Path) -> Pieces[None]:
        regression = states / "regression.safetensors"
        if not regression.exists():
            require_fitting_memory(self._spec)
        reading = self._reading(states)
        noted = None
        for _ in reading.read(self._rows_at_once()):
            percent = 100 * reading.num_read // len(reading.passages)
            if noted is None or percent // _NOTED_PERCENT > noted // _NOTED_PERCENT:
                self._tell(
                    f"fitting a drafter while idle: {percent}%"
                    + " (--no-idle-learning turns this off)" * (noted is None)
                )
                noted = percent
            yield
        fitted = yield from self._regression(reading, regression)
        self._tell("fitting a drafter while idle: the last steps")
        trim_heap()
        polishing = polish(self._loaded, self._spec, fitted, reading, states, self._rows_at_once(), self._is_wanted)
        fitted = (yield from within(_MOST_POLISHING_SECONDS, polishing)) or fitted
        folder.mkdir(exist_ok=True)
        yield from save_drafter(folder, fitted.checkpoint(), self._config.fields, Format.INT8)

    def _regression(self, reading: Reading, path: Path) -> Pieces[Fitted]:
        mark = digest([stamps(sorted(selection.BUNDLED_FOLDER.iterdir())), self._config.fields])
        with suppress(TrainingError):  # it is damaged
            if path.exists() and read_note(path) == mark:
                return Fitted.of_checkpoint(load_group(path, "fitted"))
        require_fitting_memory(self._spec)  # the KV cache may have grown meanwhile
        fitted = yield from fit(self._loaded, self._spec, reading)
        yield from in_background(partial(save_groups, path, {"fitted": fitted.checkpoint()}, mark))
        return fitted

    def _reading(self, folder: Path) -> Reading:
        with suppress(TrainingError):
            folder.mkdir(exist_ok=True)
            return Reading(self._loaded, self._spec.taps, folder)
        shutil.rmtree(folder)  # it is damaged
        folder.mkdir()
        return Reading(self._loaded, self._spec.taps, folder)

    def _rows_at_once(self) -> int:
        target = self._loaded.target
        if target.ops.device != HOST:
            return _MOST_ROWS
        rows = int(_WEIGHTS_BY_ROWS * self._loaded.threads / target.spec.outline.active_weights)
        return min(_MOST_ROWS, max(_FEWEST_ROWS, rows - rows % _FEWEST_ROWS))

    def _load(self, shelf: Shelf) -> Loaded:
        loaded = self._loaded
        config = replace(loaded.config, drafter=shelf.fitted)
        return loaded.with_drafters(select_drafters(config, open_target(config), loaded.target.spec))

    def _find(self, shelf: Shelf) -> Loaded | None:
        """What another process has fitted meanwhile. One that is damaged is deleted."""
        if shelf.has_fitted:
            with suppress(CheckpointError):
                return self._load(shelf)
            shutil.rmtree(shelf.fitted)
        return None

    def _swap(self, fitted: Loaded) -> None:
        """The table stays beside a tree's drafter, with what it has learned."""
        loaded = self._loaded
        names = (loaded.drafter_name or "").split(" + ")
        staying = [each for each in zip(names, loaded.drafters, strict=True) if loaded.planned and not each[1].taps]
        self.engine.swap_drafters([*fitted.drafters, *(drafter for _, drafter in staying)])
        self.drafter_name = " + ".join([Origin.FITTED.name.lower(), *(name for name, _ in staying)])
        replace(fitted, drafters=self.engine.drafters, drafter_name=self.drafter_name).remember_plans(self.engine)
        self._tell("the fitted drafter is in use; `foredraft train` makes a better one")


@dataclass(frozen=True)
class _Harmless:
    """A witness runs within the engine's step, where its failure would end the requests, or the process."""

    witness: Witness
    on_failure: Callable[[], None]

    def see(self, target_pass: TargetPass, outcomes: Sequence[Outcome], taps: Sequence[int]) -> None:
        with _surviving(_TUNING_ENDS):
            self.witness.see(target_pass, outcomes, taps)
            return
        self.on_failure()

    def release(self, reply: Reply) -> None:
        with _surviving(_TUNING_ENDS):
            self.witness.release(reply)
            return
        self.on_failure()


def _is_makeshift(loaded: Loaded) -> bool:
    """Whether `auto` found only the table, or the bundled drafter for what may be a fine-tune of its target."""
    selected = loaded.selected
    if selected and selected.origin is Origin.BUNDLED:
        return selected.is_in_doubt(loaded.target.spec.name)
    return bool(selected and selected.origin is Origin.LOOKUP)


@contextmanager
def _surviving(outcome: str) -> Iterator[None]:
    """Idle work leaves the engine's own state untouched, so serving goes on after its failure."""
    try:
        yield
    except RankError:
        raise
    except Exception as error:
        is_expected = isinstance(error, ForedraftError | OSError | SafetensorError)
        _log.warning("%s: %s", outcome, error, exc_info=not is_expected)
