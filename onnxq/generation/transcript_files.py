"""Where `generate --audio ... --output` writes its transcripts."""

from pathlib import Path
from typing import Any

from onnxq.data.prompt_files import recordings
from onnxq.errors import InputError
from onnxq.files import check_outputs, write_file
from onnxq.generation.subtitles import FORMATS


class TranscriptFiles:
    """One recording's file, or a folder that mirrors a folder of them. Refuses before any work."""

    def __init__(self, audio: Path, output: Path, subtitles: str | None) -> None:
        self.recordings, self.subtitles = recordings(audio), subtitles
        self._files: dict[str, Path] = {}
        named = output.suffix.lower().removeprefix(".")
        if named in (*FORMATS, "txt") and not output.is_dir():
            if audio.is_dir():
                raise InputError(f"{audio} is a folder, so --output must be one too")
            self.subtitles = subtitles or (named if named in FORMATS else None)
            self._files[str(audio)] = output
            check_outputs([output], [audio])
            return
        root = audio if audio.is_dir() else audio.parent
        sources: dict[Path, Path] = {}
        for path in map(Path, self.recordings):
            file = output / path.relative_to(root).with_suffix(f".{subtitles or 'txt'}")
            # We chose this name, and such a file may well be a transcript made by hand.
            if file.exists():
                raise InputError(f"{file} exists: remove it, or choose another folder")
            if sources.setdefault(file, path) != path:
                raise InputError(f"{sources[file]} and {path} would both be written to {file}")
            self._files[str(path)] = file

    def write(self, result: dict[str, Any]) -> dict[str, Any]:
        """Returns the result with its file under "output", unless it is a failure."""
        if "error" in result:
            return result
        file = self._files[result["audio"]]
        text = result["subtitles"] if self.subtitles else result["text"].strip() + "\n"
        write_file(file, text.encode())
        return result | {"output": str(file)}
