"""The images of the run that a model comes from, so that a fine-tuning does not forget them."""

from densenas.core.errors import DensenasError, log
from densenas.data.readers.reader import some
from densenas.data.released_splits import load_recorded, split_as
from densenas.data.sets.dataset import Data, DataRecord

# With this share of a model's training images among the new ones, the rest is not needed.
_NEARLY_ALL = 0.9


def with_earlier_classes(data: Data, earlier: DataRecord | None) -> tuple[Data, DataRecord | None]:
    """With the `earlier` images of the classes that have none, and what those images now are."""
    if not (lacking := [data.class_names[number] for number in data.lacking_classes]):
        return data, None
    try:
        if not (earlier and earlier.source):
            raise DensenasError("No run says where their earlier images are.")
        found = split_as(load_recorded(earlier), [earlier])
        record = found.record()
        if gone := [name for name in lacking if name not in found.spelt_as(lacking).class_names]:
            if not earlier.earlier:
                raise DensenasError(f"{earlier.source} has no images of {some(gone)} any more.")
            found, before = with_earlier_classes(
                found.with_classes_of([*found.class_names, *gone]), earlier.earlier
            )
            record = record.replace(earlier=before)
    except DensenasError as error:
        raise DensenasError(
            f"These images lack the model's classes {some(lacking)}, which it would forget. "
            f"{error} "
            "Add images of those classes."
        ) from None
    log.info("The images of %s are taken from %s.", some(lacking), earlier.source)
    return data.with_images_from(found, data.lacking_classes), record


def with_earlier_images(data: Data, earlier: DataRecord | None) -> tuple[Data, DataRecord | None]:
    """With all those of the runs before, and what they now are. The new images' labels win."""
    if earlier and earlier.source == data.source:
        earlier = earlier.earlier
    if not (earlier and earlier.source):
        return data, None
    found = split_as(load_recorded(earlier), [earlier])
    record = found.record()
    found, before = with_earlier_images(found.with_classes_of(data.class_names), earlier.earlier)
    if (both := data.with_images_from(found)) is data:
        return data, None
    return both, record.replace(earlier=before)


def kept_for_fine_tuning(
    data: Data, earlier: DataRecord | None, trained_on: bytes
) -> tuple[Data, DataRecord | None]:
    """As `with_earlier_images`, but it says what the model would forget if they cannot be had."""
    digests = data.train.digests
    has_all = data.train.among(trained_on).sum() * digests.itemsize >= _NEARLY_ALL * len(trained_on)
    if not (has_all or (earlier and earlier.source)):
        log.warning(
            "No run says where this model's training images are, so it may forget them. Give its "
            "run to `search train --init`, or add those images to the new ones."
        )
    try:
        both, record = with_earlier_images(data, earlier)
    except DensenasError as error:
        if has_all:
            return data, None
        raise DensenasError(
            f"The model would forget its earlier images, which cannot be read. {error} Put them "
            "back, add them to the new ones, or use `search train --forget`."
        ) from None
    if record:
        log.info(
            "%s earlier images are trained on too, so that they are not forgotten. "
            "`search train --forget` leaves them out.",
            f"{len(both.train) - len(data.train):,}",
        )
    return both, record


def as_trained(data: Data, record: DataRecord) -> tuple[Data, DataRecord | None]:
    """With the earlier images that the training of this record had."""
    if not record.earlier:
        return data, None
    add = with_earlier_images if record.keeps_earlier else with_earlier_classes
    return add(data, record.earlier)
