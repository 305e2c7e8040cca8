"""The `convlib` command. Each subcommand imports only what it needs, since start-up decides small jobs."""

import sys
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from convlib import __version__
from convlib.errors import ConvlibError, unknown
from convlib.tasks import boundary

if TYPE_CHECKING:
    from convlib.tasks.keys import Key
    from convlib.tasks.recipes import Variant

OTHER_FLAGS = {"target": ["--to"], "output": ["-o"], "adapters": ["--adapter"], "rules": ["--rule"]}


class Parser(ArgumentParser):
    def __init__(self, command: str, **settings: Any) -> None:
        description = COMMANDS[command].__doc__
        super().__init__(f"convlib {command}", description=description, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise ConvlibError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def read(self, arguments: Sequence[str], scope: str = "") -> Namespace:
        flags, rest = self.parse_known_intermixed_args(arguments)
        if rest and rest[0].startswith("-"):
            raise unknown(f"flag{scope}:", rest[0].partition("=")[0], self._option_string_actions)
        if rest:
            self.error(f"unexpected argument {rest[0]!r}")
        return flags

    def add_key(self, key: "Key") -> None:
        names = [*OTHER_FLAGS.get(key.name, ()), f"--{key.name.replace('_', '-')}"]
        shared: dict[str, Any] = {"dest": key.name, "default": SUPPRESS, "help": key.description.replace("%", "%%")}
        if key.plain_kind is bool:
            self.add_argument(*names, action=BooleanOptionalAction, **shared)
        elif key.name in ("adapters", "rules"):
            self.add_argument(*names, action="append", **shared)
        elif key.many:
            self.add_argument(*names, action="extend", nargs="+", **shared)
        else:
            self.add_argument(*names, **shared)


def convert(arguments: Sequence[str]) -> int:
    """Convert one model, without a recipe file. With --to, --help shows that target's flags."""
    from convlib.tasks.keys import Settings, declared
    from convlib.tasks.peer_flags import add_peer_flags, with_peer_keys
    from convlib.tasks.plugins import find_target
    from convlib.tasks.recipes import Recipe, given

    first = Parser("convert", add_help=False)
    first.add_key(declared(Settings)["target"])
    named = getattr(first.parse_known_args(arguments)[0], "target", declared(Settings)["target"].default)
    name, target = find_target(named, Path.cwd())
    known = declared(Settings) | declared(target.options)
    parser = Parser("convert")
    parser.add_argument("place", nargs="?", metavar="SOURCE", help=known["source"].description)
    parser.add_argument("--dry-run", action="store_true", help="show what would be built, and why")
    for key in known.values():
        parser.add_key(key)
    add_peer_flags(name, parser)
    flags = parser.read(arguments, f" for the {name} target")
    keys = {key: value for key, value in vars(flags).items() if key in known}
    if flags.place and keys.setdefault("source", flags.place) != flags.place:
        raise ConvlibError("source is given twice, as SOURCE and as --source. Keep one.")
    keys = with_peer_keys(name, keys, flags)
    for typed, values in keys.items():
        if "source" not in keys and isinstance(values, list) and len(values) > 1 and typed not in OTHER_FLAGS:
            flag = f"--{typed.replace('_', '-')}"
            raise ConvlibError(f"There is no source: {flag} took {values[-1]!r} as a value. Put SOURCE before {flag}.")
    variants = Recipe("", given(keys, Path.cwd()), Path.cwd()).variants()
    return _run(dict.fromkeys(variants, ()), flags.dry_run)


def build(arguments: Sequence[str]) -> int:
    """Build recipes of recipes.toml in the current folder. KEY=VALUE or --key VALUE overrides any key."""
    from convlib.tasks.chains import Chains
    from convlib.tasks.keys import Settings, declared
    from convlib.tasks.recipes import RECIPES, given, read_recipes
    from convlib.tasks.selection import Catalogue, recipe_keys

    parser = Parser("build")
    parser.add_argument("names", nargs="*", metavar="NAME", help="a recipe, or one variant of it")
    parser.add_argument("--dry-run", action="store_true", help="show what would be built, and why")
    recipes = {} if {"-h", "--help"} & set(arguments) else read_recipes(Path.cwd() / RECIPES)
    has_flags = any(argument.startswith("--") and argument != "--dry-run" for argument in arguments)
    known = declared(Settings) | (recipe_keys(recipes) if has_flags else {})
    for key in known.values():
        parser.add_key(key)
    flags = parser.read(arguments)
    overrides = {key: value for key, value in vars(flags).items() if key in known}
    overrides |= dict(word.split("=", 1) for word in flags.names if "=" in word)
    names = [word.removeprefix("convert:") for word in flags.names if "=" not in word]
    if not names:
        raise ConvlibError(f"Name what to build: {', '.join(recipes) or 'there is no recipe yet'}.")
    catalogue = Catalogue(recipes, given(overrides, Path.cwd()))
    chains = Chains(catalogue)
    chains.add(variant for name in names for variant in catalogue.select(name))
    chains.check_no_cycle({})
    return _run(chains.variants, flags.dry_run)


def _run(variants: Mapping["Variant", Sequence[str]], dry_run: bool) -> int:
    if dry_run:
        from convlib.tasks.dry_run import dry_run_lines
        from convlib.tasks.run import Run

        run = Run(variants, writing=False)
        run.start()
        for line in dry_run_lines(run):
            print(boundary.one_line(line))
    else:
        from convlib.tasks import api

        api.build(variants, sys.stdout)
    return 0


def inspect(arguments: Sequence[str]) -> int:
    """Describe a model, an adapter or a GGUF file from its headers."""
    from convlib.reports.inspect import inspect
    from convlib.sources.location import Location

    parser = Parser("inspect")
    parser.add_argument("path", metavar="PATH", help="a folder, a file or a Hub id")
    parser.add_argument("--json", action="store_true", help="print JSON")
    flags = parser.read(arguments)
    return inspect(Location.parse(flags.path, Path.cwd()), as_json=flags.json)


def verify(arguments: Sequence[str]) -> int:
    """Check a built folder against its digests and, if the source is at hand, against that."""
    from convlib.tasks.keys import Given, Settings, declared
    from convlib.tasks.verify import verify

    parser = Parser("verify")
    parser.add_argument("output", metavar="OUTPUT", type=_path, help="a folder that convlib built")
    parser.add_argument("--source", help="where the source is now, if it has moved")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="FILE", type=_path, help="write one self-contained page")
    parser.add_key(key := declared(Settings)["memory"])
    flags = parser.read(arguments)
    memory = key.read(Given(flags.memory, Path.cwd())) if "memory" in flags else None
    return verify(flags.output, source=flags.source, as_json=flags.json, html=flags.html, memory=memory)


def setup(arguments: Sequence[str]) -> int:
    """Fetch llama.cpp's converter, for more GGUF architectures. It comes through pip, once, and its hash is checked."""
    from importlib.util import find_spec

    from convlib.tasks.setup import COMMIT, fetch_converter

    parser = Parser("setup")
    parser.add_argument("tool", metavar="llama.cpp", help="what to fetch")
    if (tool := parser.read(arguments).tool) != "llama.cpp":
        raise unknown("tool", tool, ["llama.cpp"])
    print(f"The converter of llama.cpp {COMMIT} is in {boundary.one_line(fetch_converter())}")
    if find_spec("torch") is None:
        print("It also needs torch: pip install 'doit-convlib[llama-cpp]'")
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser()


COMMANDS: dict[str, Callable[[Sequence[str]], int]] = {
    command.__name__: command for command in (convert, build, inspect, verify, setup)
}


def run(arguments: Sequence[str]) -> int:
    """The exit status."""
    try:
        with boundary.system_faults():
            if arguments and arguments[0] in COMMANDS:
                return COMMANDS[arguments[0]](arguments[1:])
            if arguments and arguments[0] not in ("-h", "--help", "--version"):
                raise unknown("command", arguments[0], COMMANDS)
    except ConvlibError as error:
        print(f"ERROR: {boundary.one_line(error)}", file=sys.stderr)
        return 1
    if "--version" in arguments:
        print(__version__)
        return 0
    print("usage: convlib COMMAND [--help]\n")
    for name, command in COMMANDS.items():
        print(f"  {name:<9}{str(command.__doc__).partition('. ')[0].rstrip('.')}")
    return 0 if arguments else 2


def main() -> NoReturn:
    boundary.own_the_process()
    boundary.outlast_the_reader()
    boundary.exit_now(run(sys.argv[1:]))
