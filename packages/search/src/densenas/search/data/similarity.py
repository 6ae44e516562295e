"""What to tell a user whose test images may show the parts that were trained on."""

GROUP_FLAGS = (
    "Say which images show one part with --group-column NAME or --group-pattern REGEX, and each "
    "part stays on one side of the split."
)
# Fewer twins than this share of the test images move an accuracy by a fraction of a point.
_NOTABLE_SHARE = 0.01
# On inspection images, a fifth of the shots of one part are too unlike to be known for twins.
_MOSTLY_TWINS = 0.75


def twins_warning(similar: int, images: int, groups: int, held_out: bool) -> str | None:
    """For `images` test images in `groups` groups that nobody named.

    `similar` of them have a near twin in training. `held_out` says that the split is ours.
    """
    if similar and similar >= _NOTABLE_SHARE * images:
        cause = ", and could not be kept apart from it" if held_out else ""
        return (
            f"{similar:,} of the {images:,} test images have a near twin among the training "
            f"images{cause}. If twins show the same part, the accuracy is too high, and will not "
            f"hold on new parts. {GROUP_FLAGS}"
        )
    if held_out and groups < _MOSTLY_TWINS * images:
        return (
            "Many images have near twins, as shots of one part do. Those that were found are kept "
            "on one side of the split, but others may have been missed. The accuracy is then too "
            f"high, and will not hold on new parts. {GROUP_FLAGS}"
        )
    return None
