"""What `Pairs.fingerprint` leaves out, and a resumed training must not find changed."""

import hashlib

from advfast.data.images import ImageFiles
from advfast.data.pairs import Pairs
from advfast.storage import files_fingerprint

_SIDE = 32


def images_fingerprint(pairs: Pairs) -> str:
    """A short hash of the training rows' images or image features."""
    read, features = pairs.read_image, pairs.image_features
    if isinstance(read, ImageFiles):
        return files_fingerprint([read.path(row) for row in pairs.train])
    digest = hashlib.sha256()
    for row in pairs.train:
        if read:
            digest.update(read(row, _SIDE).tobytes())
        elif features is not None:
            digest.update(features[row].tobytes())
    return digest.hexdigest()[:16]
