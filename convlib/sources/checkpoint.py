"""The one reading of a folder, from headers alone. Every file in it gets a Fate, and where it lies does not matter."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal, NamedTuple

from convlib.errors import ConvlibError, some
from convlib.files import SourceFile
from convlib.formats.safetensors import CutShort, Header, Incomplete
from convlib.model import Model
from convlib.sources import kinds, roles
from convlib.sources.carried import files_by_name, files_by_reference, output_paths
from convlib.sources.checking import arrived, checked, is_expected, read_settings
from convlib.sources.listing import Listing, legible
from convlib.sources.modules import inner_folder, lifted
from convlib.sources.weights import CHOSEN_BY_CONFIG, Weights, no_weights
from convlib.tensor.stored import Stored

Wanted = Literal["model", "adapter", "either"]
NAMES_IN_A_NOTE = 12


class Fate(Enum):
    READ = "read"
    CARRIED = "carried over"
    IRRELEVANT = "irrelevant"
    LEFT_OUT = "left out"
    REFUSED = "refused"


class Fault(NamedTuple):
    error: ConvlibError
    path: str | None
    """The file to blame, if it is one."""


@dataclass
class Reading:
    listing: Listing
    lenient: bool = False
    """Collect the faults and go on with what can be read, where a conversion stops at the first."""
    fetches: bool = True
    """Whether a tokenizer on the Hub is fetched, to be checked."""
    weights: Weights | None = None
    """Chosen by `read`, unless they are given."""
    faults: list[Fault] = field(default_factory=list)
    headers: dict[str, Header] = field(default_factory=dict)
    """Those of the weight files that are whole."""
    _fates: dict[str, Fate] = field(default_factory=dict)

    def read(self, wanted: Wanted) -> Model:
        with self._blaming(kinds.MODULES):
            self._lift_inner_folder()
        if wanted != "adapter" and (splits := roles.gguf_source(self.listing)):
            return self._with_notes(self._read_gguf(splits))
        config = self._read_config()
        is_adapter = wanted == "adapter" or (wanted == "either" and roles.holds_only_an_adapter(self.listing))
        with self._blaming(None):
            self.weights = self.weights or roles.choose_weights(self.listing, config, is_adapter)
            if not self.weights:
                raise no_weights(self.listing)
        model = self.read_weights(self.weights) if self.weights else Model(self.listing.origin, {}, {}, {})
        # An output's weights have the usual names, and the key would send transformers looking for others.
        config.pop(CHOSEN_BY_CONFIG, None)
        model = replace(model, config=config, files=self._carry(config, is_adapter))
        if is_adapter:
            for path, error in roles.other_trained_state(self.listing, self._unclaimed()).items():
                self._refuse(error, path)
        elif wanted == "model":
            with self._blaming(None):
                roles.check_is_no_adapter(model)
        return self._with_notes(model)

    def read_weights(self, weights: Weights) -> Model:
        """A Model of the tensors alone."""
        self._fates |= dict.fromkeys((weights.name, *weights.paths), Fate.READ)
        files = self._weight_files(weights.paths)
        tensors: dict[str, Stored] = {}
        metadata: dict[str, str] = {}
        for path, header in self._read_headers(files):
            if repeated := min((name for name in header.tensors if name in tensors), default=None):
                both = f"{tensors[repeated].file.name} and {files[path].name}"
                remedy = f"Remove the file that does not belong, or name one, such as {self.listing.address(path)}."
                self._refuse(ConvlibError(f"{repeated} is in both {both}. {remedy}"), None)
            tensors |= header.tensors
            metadata |= header.metadata
        if len(self.headers) == len(weights.paths):
            with self._blaming(None):
                self._check_all_there(weights, tensors)
        return Model(self.listing.origin, {}, tensors, {}, tuple(files.values()), metadata)

    @property
    def fates(self) -> dict[str, Fate]:
        """By path. A subfolder that the model has no part in counts as one, and ends in a slash."""
        return dict(sorted((self._fates | {path: _fate_of_a_stray(path) for path in self._unclaimed()}).items()))

    def _unclaimed(self) -> list[str]:
        entered = {path.rpartition("/")[0] for path in self._fates}
        paths = [path for folder in sorted(entered | {""}) for path in self.listing.under(folder)]
        reached = {folder.partition("/")[0] for folder in entered}
        paths += [f"{folder}/" for folder in self.listing.folders if folder not in reached]
        return [path for path in paths if path not in self._fates]

    def _with_notes(self, model: Model) -> Model:
        left_out = [legible(path) for path, fate in self.fates.items() if fate is Fate.LEFT_OUT]
        notes = [*self.listing.notes, *model.notes]
        # The neighbours of a file that was named are not expected to go with it.
        if left_out and not self.listing.named:
            names = some(left_out, NAMES_IN_A_NOTE)
            notes.append(f"Left out of {self.listing.origin.name}, as no part of the model: {names}.")
        return replace(model, notes=tuple(notes))

    def _lift_inner_folder(self) -> None:
        if not self.listing.named and (folder := inner_folder(self.listing)):
            roles.check_nothing_above(self.listing, folder)
            self._fates |= dict.fromkeys(self.listing.under(folder), Fate.READ)
            self.listing = lifted(self.listing, folder)

    def _read_gguf(self, splits: Weights) -> Model:
        from convlib.formats.gguf.names import is_gguf
        from convlib.sources.gguf import read_gguf

        self.weights = splits
        self._fates |= dict.fromkeys(splits.paths, Fate.READ)
        # A projector beside it is not converted, which the user should hear.
        self._fates |= {name: Fate.LEFT_OUT for name in self._unclaimed() if is_gguf(name)}
        files = self._weight_files(splits.paths)
        if not self.faults:
            with self._blaming(splits.name):
                return read_gguf(self.listing.origin, files, splits.name)
        return Model(self.listing.origin, {}, {}, {})

    def _read_config(self) -> dict[str, Any]:
        if is_expected(self.listing, kinds.CONFIG):
            self._fates[kinds.CONFIG] = Fate.READ
            with self._blaming(kinds.CONFIG):
                config = read_settings(self.listing, kinds.CONFIG)
                roles.check_one_config(self.listing, config)
                return config
        return {}

    def _carry(self, config: Mapping[str, Any], is_adapter: bool) -> dict[str, SourceFile]:
        found = files_by_name(self.listing)
        with self._blaming(None):
            found = files_by_reference(self.listing, config) | found
        if is_adapter and is_expected(self.listing, kinds.ADAPTER_CONFIG):
            found[kinds.ADAPTER_CONFIG] = kinds.SETTINGS
        files = {}
        for path, output_path in output_paths(found).items():
            if path not in self._fates:
                self._fates[path] = Fate.READ if path in kinds.ONLY_READ else Fate.CARRIED
                with self._blaming(path):
                    files[output_path] = self._side_file(path, found[path])
        return dict(sorted(files.items()))

    def _side_file(self, path: str, kind: kinds.FileKind) -> SourceFile:
        if not self.fetches and kind is not kinds.SETTINGS and self.listing.origin.on_hub:
            return arrived(self.listing, path)
        return checked(self.listing, path, kind)

    def _weight_files(self, paths: Sequence[str]) -> dict[str, SourceFile]:
        if missing := [path for path in paths if not self.listing.find(path)]:
            name = self.listing.origin.name
            error = Incomplete(f"{name} lacks {some(missing)}. Download it, or set `wait` if it is on its way.")
            for path in missing:
                self._refuse(error, path)
        files = {}
        for path in filter(self.listing.find, paths):
            with self._blaming(path):
                files[path] = arrived(self.listing, path)
        return files

    def _read_headers(self, files: Mapping[str, SourceFile]) -> Iterator[tuple[str, Header]]:
        try:
            self.headers = dict(zip(files, self.listing.read_headers(list(files.values())), strict=True))
        except ConvlibError:
            if not self.lenient:
                raise
        for path, file in files.items():
            try:
                if path not in self.headers:
                    (self.headers[path],) = self.listing.read_headers([file])
                yield path, self.headers[path]
            except ConvlibError as error:
                self._refuse(error, path)
                if isinstance(error, CutShort):
                    yield path, error.header

    def _check_all_there(self, weights: Weights, tensors: Mapping[str, Stored]) -> None:
        for name, path in weights.listed.weight_map.items():
            if name not in tensors:
                raise ConvlibError(
                    f"The index puts {name} in {path}, which does not hold it. "
                    f"Download both again, or remove {weights.name} if it is left from another model."
                )
        if not tensors:
            raise ConvlibError(f"{self.listing.origin.name} holds no tensors. Save or download it again.")

    @contextmanager
    def _blaming(self, path: str | None) -> Iterator[None]:
        try:
            yield
        except ConvlibError as error:
            self._refuse(error, path)

    def _refuse(self, error: ConvlibError, path: str | None) -> None:
        if not self.lenient:
            raise error
        if isinstance(error, Incomplete):
            path = error.path or path
        self.faults.append(Fault(error, path))
        if path:
            self._fates[path] = Fate.REFUSED


def _fate_of_a_stray(path: str) -> Fate:
    return Fate.IRRELEVANT if kinds.is_irrelevant(path) else Fate.LEFT_OUT
