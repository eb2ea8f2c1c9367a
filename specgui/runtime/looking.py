"""Turns the pictures of a prompt into the stretches of rows that its lanes will carry."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from specgui.cache.patches import Stretch
from specgui.sampling.filters import Floats
from specgui.text.picture_format import ROW, pictures_in
from specgui.text.prompts import Prompt
from specgui.vision.encoder import PictureEncoder

STEPS = 100  # of progress, for each picture


def stretches_of(
    prompt: Prompt, encoder: PictureEncoder, namespace: Hashable, tell: Callable[[int, int], None]
) -> list[Stretch]:
    """`tell` is given the steps done and their total, for pictures that are new. It may raise, to stop the work."""
    pictures = pictures_in(prompt.messages)
    found: dict[str, Sequence[Floats] | None] = {each.digest: encoder.recall(each, namespace) for each in pictures}
    new = [*{each.digest: each for each in pictures if not found[each.digest]}.values()]

    def step(number: int, share: float) -> None:
        tell(int(STEPS * (number + share)), STEPS * len(new))

    for number, picture in enumerate(new):
        step(number, 0)
        found[picture.digest] = encoder.encode(picture, namespace, partial(step, number))
    stretches, start = [], 0
    for picture in pictures:
        for embeddings in found[picture.digest] or ():
            start, is_whole = prompt.ids.index(ROW, start), bool(encoder.family.whole_rows)
            stretches.append(Stretch(start, embeddings, picture.digest, is_whole, encoder.layout(picture).width))
            start += len(embeddings)
    return stretches
