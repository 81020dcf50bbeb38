"""GGUF, the format of llama.cpp: typed metadata, a table of tensors, and their aligned bytes."""

from ckport import Checkpoint, Error, Format, Holds, Location

from .header import DTYPES, MAGIC
from .reading import read_gguf, split_files
from .writing import BLOCKS, note_ggml_limits, with_raw_blocks, write_gguf


class Gguf(Format):
    """A GGUF file, or a split set of them. A quantized tensor opens as its blocks, at NAME/TYPE.

    metadata=OTHER.gguf writes that file's metadata and tokenizer in place of the source's. Without either, those of
    a Llama, Mistral or Qwen model come from its config.json and tokenizer.json.

    Example: ckport convert tuned/ tuned.gguf -t 'port gguf' --to 'gguf metadata=base.gguf'
    """

    holds = Holds(dtypes=[*DTYPES.values(), BLOCKS], record=True, properties=True)

    def sniff(self, source: Location) -> bool:
        return source.head.startswith(MAGIC) or _set_in(source) is not None

    def locate(self, source: Location) -> Location | None:
        files = split_files(source)
        return files[0] if source in files and source.exists() and files[0].exists() else None

    def read(self, source: Location) -> Checkpoint:
        return read_gguf(_set_in(source) or source)

    def prepare(self, ckpt: Checkpoint, target: Location, *, metadata: Location | None = None) -> Checkpoint:
        from .metadata import described  # sniffing imports this module for every file

        if len(split_files(target)) > 1:
            raise Error("ckport writes one GGUF file, not a part of a set", remedy="Choose a name without '-of-'.")
        ckpt = with_raw_blocks(described(ckpt, metadata))
        note_ggml_limits(ckpt)
        return ckpt

    def write(self, ckpt: Checkpoint, target: Location) -> None:
        write_gguf(ckpt, target)

    def read_back(self, ckpt: Checkpoint, target: Location) -> Checkpoint:
        return with_raw_blocks(read_gguf(target))


def _set_in(directory: Location) -> Location | None:
    """A file of the split set that is all that a directory holds, as large models are published."""
    names = directory.names() if directory.is_dir() else []
    if names and set(names) <= {file.name for file in split_files(directory / names[0])}:
        return directory / names[0]
    return None
