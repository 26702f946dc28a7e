"""The tests of images, whose decoders are built apart for Windows."""

# ruff: noqa: F401

from test_images import (
    path,
    server,
    test_a_bad_image_is_refused,
    test_a_file_has_the_pixels_that_pillow_gives,
    test_a_folder_and_any_drafting_give_the_goldens,
)
