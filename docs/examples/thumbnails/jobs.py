"""Makes thumbnails. Run it with `stowq worker jobs:app --processes 2`."""

import os
from pathlib import Path
from uuid import UUID

from PIL import Image, ImageOps, UnidentifiedImageError

import stowq
from stowq.tasks import GiveUp

DATA = Path(os.environ.get("THUMBNAILS_DATA", "data")).absolute()
UPLOADS, THUMBNAILS = DATA / "uploads", DATA / "thumbnails"
SIZE = (128, 128)

app = stowq.Tasks(os.environ.get("THUMBNAILS_TASKS", DATA / "tasks"))


def save(path: Path, write) -> None:
    """The file appears whole or not at all, and is on disk when this returns."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A job that runs again takes over the draft that its last attempt left.
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    if os.name == "posix":  # On Windows Python cannot open a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@app.task(timeout=60)
def make_thumbnail(upload: UUID) -> str:
    """Safe to run twice: the second run writes the same file again."""
    try:
        with Image.open(UPLOADS / str(upload)) as image:
            thumbnail = ImageOps.contain(ImageOps.exif_transpose(image).convert("RGB"), SIZE)
    except (UnidentifiedImageError, Image.DecompressionBombError) as error:
        raise GiveUp("the upload is not an image that can be read") from error
    name = f"{upload}.jpg"
    save(THUMBNAILS / name, lambda file: thumbnail.save(file, "JPEG"))
    return name
