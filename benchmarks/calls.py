"""What a call through `turbine_te.load` costs beyond IREE's own: `python -m benchmarks.calls`."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import iree.runtime as rt
import torch

import turbine_te as tte
from benchmarks.timing import time_interleaved


class Masked(torch.nn.Linear):
    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:  # type: ignore[override]
        y = super().forward(x) * mask
        return {"rows": y, "total": y.sum(0)}


def callers(path: Path, tensors: tuple[torch.Tensor, ...], threads: int) -> dict[str, Callable[[], Any]]:
    """All of them on one device, with the same workers."""
    run, arrays = tte.load(path, threads=threads), [tensor.numpy().copy() for tensor in tensors]
    device, instance = run._session._device.hal, rt.VmInstance()  # type: ignore[attr-defined]
    module = rt.VmModule.mmap(instance, str(path))
    context = rt.VmContext(instance, [rt.create_hal_module(instance, device), module])
    function, ready = module.lookup_function("main"), rt.VmVariantList(len(arrays))
    for array in arrays:
        ready.push_ref(rt.asdevicearray(device, array)._buffer_view.ref)
    invoker = rt.FunctionInvoker(context, device, function)

    def through_iree() -> Any:
        results = invoker(*arrays)
        return [each.to_host() for each in (results if isinstance(results, tuple) else [results])]

    return {
        "invoke": lambda: context.invoke(function, ready, rt.VmVariantList(2)),
        "iree.runtime": through_iree,
        "load, NumPy": lambda: run(*arrays),
        "load, torch": lambda: run(*tensors),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, rows = parser.parse_args().rounds, {0: torch.export.Dim("rows")}
    models = {
        "1 in, 1 out": (torch.nn.Linear(8, 8), (torch.randn(2, 8),), None),
        "2 in, 2 out, dynamic": (Masked(8, 8), (torch.randn(2, 8), torch.ones(2, 1)), (rows, rows)),
    }
    print("Microseconds a call. `invoke` is the bare VmContext.invoke, on buffers that are ready and results unread.")
    for name, (model, tensors, shapes) in models.items():
        with tempfile.TemporaryDirectory() as folder:
            tte.aot.export(model, *tensors, dynamic_shapes=shapes).compile(path := Path(folder, "model.vmfb"))
            for threads in (1, 2):
                times = time_interleaved(callers(path, tensors, threads), rounds)
                print(f"{name:22} threads {threads}", *(f"  {key} {each * 1e6:.1f}" for key, each in times.items()))


if __name__ == "__main__":
    main()
