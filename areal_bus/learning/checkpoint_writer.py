"""Writing a rank's part of a checkpoint without a copy of it all in host memory."""

from dataclasses import replace
from itertools import accumulate, groupby

from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

FILE_VALUES = 1 << 28  # 1 GiB in fp32. A file may hold one more tensor.


class SmallFileWriter(FileSystemWriter):
    """torch keeps each tensor that it has copied from a GPU until the file is done, and writes one a rank."""

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        sizes = (item.tensor_data.chunk.sizes.numel() if item.tensor_data else 0 for item in plan.items)
        numbers = (start // FILE_VALUES for start in accumulate(sizes, initial=0))
        results: list[WriteResult] = []
        for number, pairs in groupby(zip(numbers, plan.items, strict=False), key=lambda pair: pair[0]):
            place = replace(
                plan.storage_data, prefix=plan.storage_data.prefix + (f"{number}_" if number else "")
            )
            part = replace(plan, items=[item for _, item in pairs], storage_data=place)
            results += super().write_data(part, planner).wait()
        written: Future[list[WriteResult]] = Future()
        written.set_result(results)
        return written
