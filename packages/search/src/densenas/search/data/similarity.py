"""What to tell a user whose test images may show the parts that were trained on."""

GROUP_FLAGS = (
    "Say which images show one part with --group-column NAME or --group-pattern REGEX, and each "
    "part stays on one side of the split."
)
# On inspection images, a tenth of the shots of one part are too unlike to be known for twins.
_MOSTLY_TWINS = 0.75


def left_out_notice(left_out: int, images: int) -> str:
    return (
        f"{left_out:,} of the {images:,} test images are left out of the accuracy, since a copy, a "
        "near twin or another image of their group is among the training images."
    )


def twins_warning(images: int, groups: int) -> str | None:
    """For test images that were held out here, in `groups` groups that nobody named."""
    if groups >= _MOSTLY_TWINS * images:
        return None
    return (
        "Many images have near twins, as shots of one part do. Those that were found are kept "
        "on one side of the split, but others may have been missed. The accuracy is then too "
        f"high, and will not hold on new parts. {GROUP_FLAGS}"
    )
