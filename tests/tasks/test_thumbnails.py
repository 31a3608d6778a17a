import io

import numpy as np
import pytest
from PIL import Image

from tasks.classification.thumbnails import Thumbnails
from tasks.data.images import made_up_image


@pytest.mark.parametrize("max_bytes", [0, 1000, 10**6])
def test_each_image_and_size_gets_its_own_pixels_however_full_the_cache_is(max_bytes):
    thumbnails = Thumbnails(max_bytes)
    for seed, size in [(0, 8), (1, 8), (0, 5)] * 2:
        image = Image.open(io.BytesIO(made_up_image(seed)))
        expected = np.array(image.resize((size, size), Image.Resampling.BILINEAR))
        assert (thumbnails.of(made_up_image(seed), size).permute(1, 2, 0).numpy() == expected).all()


def test_images_are_decoded_once_until_the_cache_is_full():
    thumbnails = Thumbnails(max_bytes=1000)
    first, second = made_up_image(0), made_up_image(1)
    assert thumbnails.of(first, 8) is thumbnails.of(first, 8)
    assert thumbnails.of(second, 8) is not thumbnails.of(second, 8)
