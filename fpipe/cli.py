"""The `fpipe` command. It does not import torch."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import click

from fpipe import schedules
from fpipe.errors import Error, nearest
from fpipe.programs import pictures
from fpipe.programs.lower import lower
from fpipe.programs.notation import MAX_TEXT
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, amounts, simulate
from fpipe.programs.timeline import Timeline

_DEFAULTS = {
    **dict.fromkeys(["forward", "input_grad", "weight_grad", "held_after_forward", "held_after_input_grad"], 1),
    "held_before_recompute": 0,
}
_EPILOG = f"""SCHEDULE is a CSV file or one of: {", ".join(schedules.BY_NAME)}.

A cost is one number for a rank's even share of the model (1 by default), or a list such as 1,1,1,2.5 for the model's
consecutive parts. Parts are joined or divided to fit each schedule's stages, so schedules compare on the same model."""


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


_COUNT = click.IntRange(1)
_SIZES = [
    click.option("-r", "--ranks", type=_COUNT, help="For a named schedule.  [default: 4]"),
    click.option("-m", "--microbatches", type=_COUNT, help="For a named schedule.  [default: twice the ranks]"),
    click.option("--stages-per-rank", type=_COUNT, help="For the looped and interleaved schedules.  [default: 2]"),
]
_COSTS = [
    *(click.option(f"--{name.replace('_', '-')}", type=_numbers, metavar="COST") for name in _DEFAULTS),
    click.option("--latency", type=float, help="The time from one rank to another."),
    click.option("--costs", metavar="FILE", help="A JSON object with any of the fields of fpipe.Costs."),
    click.option("-o", "--output", type=click.Path(path_type=Path), help="Write .svg, .json (Perfetto) or .csv."),
]


@click.group(epilog=_EPILOG, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fpipe")
def main() -> None:
    """Draw, check, compare and search pipeline schedules."""


def _command(*options: Callable[..., Any]) -> Callable[[Callable[..., None]], click.Command]:
    def decorate(function: Callable[..., None]) -> click.Command:
        for option in reversed(options):
            function = option(function)
        return main.command(epilog=_EPILOG)(_reported()(function))

    return decorate


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly when the reader has gone.
    except (Error, OSError) as error:
        raise click.ClickException(str(error)) from None


@_command(click.argument("schedule"), *_SIZES, *_COSTS)
@click.option("--lowered", is_flag=True, help="With the transfers that lowering adds.")
@click.option("--sharded", is_flag=True, help="Lowered for sharded replicas, with the collectives.")
def show(schedule: str, lowered: bool, sharded: bool, **options: Any) -> None:
    """Draw a schedule's timeline."""
    program = _load([schedule], options)[schedule]
    costs = _costs(program, options)
    if lowered or sharded:
        rows = lower(program, costs=costs, forward_only=program.graph.forward_only, sharded=sharded)
        program = Schedule(rows, parents=program.parents)
    timelines = {schedule: simulate(program, costs)}
    _write(options["output"], timelines, program)
    click.echo(pictures.terminal(timelines))


@_command(click.argument("names", metavar="SCHEDULE...", nargs=-1, required=True), *_SIZES)
def check(names: Sequence[str], **options: Any) -> None:
    """Check that schedules are complete and cannot deadlock."""
    for name, program in _load(names, options).items():
        sizes = f"{program.ranks} ranks, {program.stages} stages, {program.microbatches} microbatches"
        click.echo(f"{name}: valid, {sizes}{', forwards only' if program.graph.forward_only else ''}")


@_command(click.argument("names", metavar="[SCHEDULE]...", nargs=-1), *_SIZES, *_COSTS)
def compare(names: Sequence[str], **options: Any) -> None:
    """List schedules, fastest first. With none given, list all that are built in."""
    programs = _load(names or list(schedules.BY_NAME), options)
    timelines = {name: simulate(program, _costs(program, options)) for name, program in programs.items()}
    _write(options["output"], timelines, None)
    width = max(map(len, ["schedule", *programs]))
    click.echo(f"{'schedule':{width}}  ranks  stages  microbatches     makespan  bubble  span bubble  peak memory")
    for name, timeline in sorted(timelines.items(), key=lambda item: round(item[1].makespan, 9)):
        program, memory = programs[name], max(timeline.peak_memory)
        click.echo(
            f"{name:{width}}{program.ranks:7}{program.stages:8}{program.microbatches:14}{timeline.makespan:13g}"
            f"{timeline.bubble:8.1%}{timeline.span_bubble:13.1%}{memory:13g}"
        )


@_command(click.argument("schedule"), *_SIZES, *_COSTS)
@click.option("--memory-limit", type=float, help="For each rank.  [default: the peak of SCHEDULE]")
@click.option("--measure", type=click.Choice(["makespan", "span"]), default="makespan", show_default=True)
@click.option("--recompute", is_flag=True, help="Let the order have R actions.")
def search(
    schedule: str, memory_limit: float | None, recompute: bool, measure: Literal["makespan", "span"], **options: Any
) -> None:
    """Search for the best order of a schedule's stages and microbatches."""
    program = _load([schedule], options)[schedule]
    costs = _costs(program, options)
    before = simulate(program, costs)
    limit = max(before.peak_memory) if memory_limit is None else memory_limit
    found = schedules.search(
        costs,
        program.placement,
        program.microbatches,
        limit,
        measure=measure,
        parents=program.parents,
        recompute=recompute,
    )
    timelines = {schedule: before, "searched": simulate(found, costs)}
    _write(options["output"], timelines, found)
    click.echo(pictures.terminal(timelines))


def _load(names: Sequence[str], options: dict[str, Any]) -> dict[str, Schedule]:
    """Files first, so that named schedules take the sizes that were not given from a file beside them."""
    files = {name: _read_schedule(name) for name in names if name not in schedules.BY_NAME}
    for name, program in files.items():
        for size in ("ranks", "microbatches"):
            if options[size] not in (None, getattr(program, size)):
                raise Error(f"{name} has {getattr(program, size)} {size}, but --{size} is {options[size]}.")
    like = next(iter(files.values()), None)
    ranks = options["ranks"] or (like.ranks if like else 4)
    microbatches = options["microbatches"] or (like.microbatches if like else 2 * ranks)
    looped = [name for name, build in schedules.BY_NAME.items() if build.__kwdefaults__]
    keywords = {"stages_per_rank": options["stages_per_rank"]} if options["stages_per_rank"] else {}
    if keywords and set(looped).isdisjoint(names):
        raise Error(f"--stages-per-rank applies only to {', '.join(looped)}.")
    return {
        name: files.get(name) or schedules.BY_NAME[name](ranks, microbatches, **keywords if name in looped else {})
        for name in names
    }


def _read_schedule(name: str) -> Schedule:
    if name != "-" and not Path(name).exists():
        raise Error(f"{name!r} is neither a file nor a schedule.{nearest(name, schedules.BY_NAME)}")
    try:
        return Schedule.from_csv(_read(name))
    except Error as error:
        raise Error(f"{name}: {error}") from None


def _read(name: str) -> str:
    try:
        with click.open_file(name, encoding="utf-8-sig") as file:
            return str(file.read(MAX_TEXT + 1))
    except UnicodeDecodeError as error:
        raise Error(f"The file is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def _costs(program: Schedule, options: dict[str, Any]) -> Costs:
    names = [*_DEFAULTS, "latency"]
    try:
        given = dict(json.loads(_read(options["costs"]))) if options["costs"] else {}
    except (ValueError, TypeError) as error:
        raise Error(f"{options['costs']} is not a JSON object: {error}.") from None
    for name in given.keys() - set(names):
        raise Error(f"{options['costs']}: {name!r} is not a field of Costs.{nearest(str(name), names)}")
    given |= {name: options[name] for name in names if options[name] is not None}
    columns: dict[str, Any] = {name: _spread(name, given.get(name, cost), program) for name, cost in _DEFAULTS.items()}
    return Costs(**columns, latency=given.get("latency", 0))


def _spread(name: str, cost: Any, program: Schedule) -> list[float]:
    """A cost of the model's parts as a cost of the program's stages."""
    parts, stages = amounts(name, cost if isinstance(cost, list) else [cost]), program.stages
    if len(parts) == 1:
        return [parts[0] * program.ranks / stages] * stages
    if parts and len(parts) % stages == 0:
        size = len(parts) // stages
        return [sum(parts[n : n + size]) for n in range(0, len(parts), size)]
    if parts and stages % len(parts) == 0:
        size = stages // len(parts)
        return [part / size for part in parts for _ in range(size)]
    raise Error(f"{name} has {len(parts)} entries, which do not join or divide evenly into {stages} stages.")


def _write(path: Path | None, timelines: dict[str, Timeline], program: Schedule | None) -> None:
    writers = {".svg": lambda: pictures.svg(timelines), ".json": lambda: pictures.perfetto(timelines)}
    if program:
        writers[".csv"] = program.to_csv
    if path:
        if path.suffix.lower() not in writers:
            raise Error(f"--output must end in {' or '.join(writers)}, unlike {str(path)!r}.")
        path.write_text(writers[path.suffix.lower()](), encoding="utf-8")
