"""Turns the name of a model on the Hugging Face Hub into a local folder."""

from __future__ import annotations

import re
from pathlib import Path

from autopar.errors import CheckpointError
from autopar.runtime.comm.world import Peers
from autopar.state.files import weights_in
from autopar.util.documents import PathLike

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDINGS = (".pt", ".pth", ".bin", ".safetensors", ".json", ".ckpt")
# Safe files come first, and only those at the top of the repository.
_KINDS = (["model*.safetensors*", "diffusion_pytorch_model.safetensors*"], ["pytorch_model*.bin*"])


def resolve(path: PathLike, peers: Peers) -> Path:
    """Text is a name if it looks like one, and not even its first part exists here. The first rank downloads first."""
    local = Path(path).expanduser()
    if not (isinstance(path, str) and _NAME.fullmatch(path)) or path.endswith(_FILE_ENDINGS):
        return local.absolute()
    if peers.on_first(Path(local.parts[0]).exists):
        return local.absolute()
    peers.on_first(lambda: _download(path))
    return peers.together(lambda: _download(path))


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download

        for patterns in _KINDS:
            if weights_in(folder := Path(snapshot_download(name, allow_patterns=patterns))):
                break
    except Exception as error:
        raise CheckpointError(f"{name} is no file or folder, and cannot be fetched from the Hub: {error}") from error
    return folder
