"""`stridewise transcribe`: write down a sound file's speech, as text or as subtitles."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from stridewise.cli.exporting import exported
from stridewise.cli.options import add_examples, positive
from stridewise.cli.output import check_destination
from stridewise.cli.tasks import MODEL_HELP, add_compiling, open_task
from stridewise.speech.transcript import Transcript
from stridewise.support.files import replacing

_FORMATS: dict[str, Callable[[Transcript], str]] = {
    "text": "{}\n".format,
    "srt": Transcript.srt,
    "vtt": Transcript.vtt,
    "json": Transcript.json,
}
_PASSED_ON = (
    *("language", "task", "prompt", "num_beams", "temperature", "seed"),
    *("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"),
    "condition_on_prev_tokens",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL SOUND [options]"
    add_examples(
        parser,
        "whisper.sw talk.mp3",
        "whisper.sw talk.flac --language french --num-beams 5 -o talk.srt",
    )
    add, count = parser.add_argument, positive(int)
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("sound", metavar="SOUND", help="a WAV, FLAC or MP3 file; - reads standard input")
    add("-o", "--output", metavar="FILE", help="default: standard output")
    formats = parser.add_mutually_exclusive_group().add_argument
    formats("--format", choices=_FORMATS, help="default: as the output's suffix says, or text")
    formats("--json", action="store_true", help="the same as --format json")
    add("--threads", type=count, metavar="N", help="the most that the model may use")
    add("-q", "--quiet", action="store_true", help="show no progress")

    add = parser.add_argument_group("decoding").add_argument
    add("--language", help="the spoken one, by code or name (default: detect it)")
    add("--task", choices=("transcribe", "translate"), help="translate writes English")
    add("--prompt", metavar="TEXT", help="what came before, such as the names to expect")
    add("--num-beams", type=count, metavar="N", help="search with this many beams")
    add("--condition-on-prev-tokens", action="store_true", default=None, help="carry text over")
    add(
        "--temperature",
        type=numbers,
        metavar="T[,T...]",
        help="0 takes the likeliest token; each further one is tried if a threshold is missed",
    )
    add("--compression-ratio-threshold", type=float, metavar="X", help="above it, text repeats")
    add("--logprob-threshold", type=float, metavar="X", help="below it, text is too unlikely")
    add("--no-speech-threshold", type=float, metavar="P", help="above it, unlikely text is silence")
    add("--seed", type=positive(int, or_zero=True), metavar="N", help="for sampling")
    add_compiling(parser)


def numbers(text: str) -> list[float]:
    return [*map(positive(float, or_zero=True), text.split(","))]


def run(arguments: argparse.Namespace) -> None:
    sound, output = "/dev/stdin" if arguments.sound == "-" else arguments.sound, arguments.output
    suffix = Path(output or "").suffix[1:].lower()
    form = "json" if arguments.json else arguments.format or suffix
    form = form if form in _FORMATS else "text"
    if output:
        check_destination(output, arguments.model, sound)
    task = open_task(arguments, "transcribe", lambda: exported(arguments, "transcribe"))
    how = {name: x for name in _PASSED_ON if (x := getattr(arguments, name)) is not None}
    with _progress_bar(is_shown=sys.stderr.isatty() and not arguments.quiet) as progress:
        transcript = task.transcribe(sound, timestamps=form != "text", progress=progress, **how)
    # Subtitles and JSON are UTF-8 in any locale.
    content = _FORMATS[form](transcript).encode()
    if output:
        with replacing(output, may_stream=True) as file:
            file.write(content)
    else:
        sys.stdout.buffer.write(content)


@contextlib.contextmanager
def _progress_bar(is_shown: bool) -> Iterator[Callable[[float, float], None] | None]:
    if not is_shown:
        yield None
        return
    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        line = bar.add_task("reading", total=None)

        def update(done: float, total: float) -> None:
            label = f"transcribing {done:.0f} of {total:.0f} s"
            bar.update(line, completed=done, total=total, description=label)

        yield update
