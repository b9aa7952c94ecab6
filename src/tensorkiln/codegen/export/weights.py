"""`NAME.weights`: each block of weights of a model's programs once, and then their hash."""

import hashlib
import itertools
import zlib

from tensorkiln.runtime.artifact import Artifact


class WeightsFile:
    """The `digest` ties the file to its library. `table` is a relocatable program's, as offsets."""

    def __init__(self, artifact: Artifact) -> None:
        blocks = {id(block): block for program in artifact.programs() for block in program.blocks}
        *starts, self.size = itertools.accumulate((x.size for x in blocks.values()), initial=0)
        offsets = dict(zip(blocks, starts))
        # Only the last program can be relocatable.
        last = artifact.programs()[-1]
        table = last.weight_table([offsets[id(block)] for block in last.blocks])
        self.table: list[int] = table.tolist() if last.is_relocatable else []
        whole, self.checksum = hashlib.sha256(), 0
        for block in blocks.values():
            whole.update(block.data)
            self.checksum = zlib.crc32(block.data, self.checksum)
        self.digest = whole.digest()
        self.pieces: list[bytes | memoryview] = [*(x.data for x in blocks.values()), self.digest]
