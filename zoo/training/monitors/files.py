"""The monitors that write files: CSV and TensorBoard."""

import csv
import io
import os
import re
import socket
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from zoo.errors import InputError
from zoo.training.config.watching import Files
from zoo.training.monitors.client import LOSS, PREFIX, Client, Row

_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]')  # in a file's name, on some system
_NAME_BYTES = 200


def file_name(text: str) -> str:
    """One part of a path, which cannot lead to another folder."""
    name = _UNSAFE.sub("_", text).encode(errors="replace")
    if len(name) > _NAME_BYTES:
        name = b"%s-%08x" % (name[:_NAME_BYTES], zlib.crc32(name))
    return name.decode(errors="ignore") if name.strip(b". ") else "_" * len(name)


class _InFolder(Client):
    """No file stays open between writes, so a forked data loader inherits no buffer."""

    def __init__(self, section: Files) -> None:
        self._section = section

    def load(self) -> None:
        self._start = os.getcwd()  # the script may change it later

    def open(self, flush: Callable[[], object]) -> None:
        if "://" in (root := self._section.output_path):
            raise InputError(f"output_path must be a folder of this machine, not {root!r}.")
        parts = (file_name(part) for part in self._section.job_name.split("/") if part not in ("", "."))
        self._folder = Path(self._start, os.path.expanduser(root), *parts)
        self._folder.mkdir(parents=True, exist_ok=True)


class CsvClient(_InFolder):
    """DeepSpeed's layout: a file for each tag, with the columns `step` and the tag's last part."""

    def open(self, flush: Callable[[], object]) -> None:
        super().open(flush)
        self._paths: dict[str, Path] = {}

    def write(self, rows: list[Row]) -> None:
        lines = defaultdict(list)
        for row in rows:
            for tag, value in row.values.items():
                lines[tag].append(f"{row.samples},{value!r}\r\n")
        for tag, new in lines.items():
            with open(self._paths.get(tag) or self._claim(tag), "ab") as file:
                file.write((b"" if file.tell() else _header(tag)) + "".join(new).encode())

    def rewind(self, samples: int) -> None:
        """The void rows move to a file beside theirs. Those of an earlier run under the same name stay."""
        for path in filter(_is_a_tags, self._folder.glob(f"{_stem(PREFIX)}*.csv")):
            first_void = samples + (path.stem != _stem(LOSS))
            lines = _whole_lines(path)
            kept = len(lines)
            while kept and (x := lines[kept - 1].partition(b",")[0]).isdigit() and int(x) >= first_void:
                if kept < len(lines) and int(x) > int(lines[kept].partition(b",")[0]):
                    break
                kept -= 1
            _set_aside(path, lines, kept)

    def _claim(self, tag: str) -> Path:
        path = self._folder / f"{_stem(tag)}.csv"
        if path.name.lower() in {taken.name.lower() for taken in self._paths.values()}:  # as with "a/b" and "a b"
            path = path.with_name(f"{path.stem}-{zlib.crc32(tag.encode()):08x}.csv")
        if path.is_file():
            _whole_lines(path)
        self._paths[tag] = path
        return path


def _stem(tag: str) -> str:
    return file_name(tag.replace(" ", "_"))


def _header(tag: str) -> bytes:
    name, text = tag.rpartition("/")[2], io.StringIO()
    if name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r")):
        name = f"'{name}"  # or a spreadsheet would run it as a formula
    # Some spreadsheets split at semicolons, and take what follows for a cell whatever the quotes.
    name = re.sub(r"([;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", name)
    csv.writer(text).writerow(["step", name])
    return text.getvalue().encode()


def _whole_lines(path: Path) -> list[bytes]:
    """Also sets aside a last line with no end: a kill or a full disk may have cut it, or an editor saved it so."""
    lines = path.read_bytes().splitlines(keepends=True)
    if lines and not lines[-1].endswith(b"\n"):
        unended = lines.pop()
        _set_aside(path, [*lines, unended + b"\r\n"], len(lines))
    return lines


def _set_aside(path: Path, lines: list[bytes], kept: int) -> None:
    if kept < len(lines):
        with open(f"{path}.replaced", "ab") as file:
            file.writelines(lines[kept:])
        os.truncate(path, sum(map(len, lines[:kept])))


def _is_a_tags(path: Path) -> bool:
    """Not a copy that the user keeps beside it, whose name no longer ends in its column's."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        column = file.readline().rstrip("\n").partition(",")[2]
    return path.stem.endswith(f"_{_stem(column)}")


class TensorBoardClient(_InFolder):
    """Writes the records itself: SummaryWriter has a thread of its own, and waits for ever once that has failed."""

    package = "tensorboard"

    def load(self) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        super().load()
        self._messages, self._writer = event_pb2, RecordWriter

    def open(self, flush: Callable[[], object]) -> None:
        super().open(flush)
        # TensorBoard reads the files in the order of their names.
        self._path = self._folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._append([self._messages.Event(wall_time=time.time(), file_version="brain.Event:2")])

    def write(self, rows: list[Row]) -> None:
        events = [self._messages.Event(wall_time=row.time, step=row.samples) for row in rows]
        for event, row in zip(events, rows, strict=True):
            for tag, value in row.values.items():
                event.summary.value.add(tag=tag, simple_value=value)
        self._append(events)

    def rewind(self, samples: int) -> None:
        start = self._messages.SessionLog(status=self._messages.SessionLog.START)
        # One of TensorBoard's readers skips the first such event of a run.
        self._append([self._messages.Event(wall_time=time.time(), step=samples + 1, session_log=start)] * 2)

    def _append(self, events: list) -> None:
        with self._path.open("ab") as file:
            writer = self._writer(file)
            for event in events:
                writer.write(event.SerializeToString())
