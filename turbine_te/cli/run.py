"""`turbine-te run`."""

from argparse import Namespace

import numpy as np

from turbine_te.cli import values
from turbine_te.cli.calls import described, entry_point, given_inputs, load_artifact
from turbine_te.errors import InputError
from turbine_te.runtime.manifest import NEXT_SUFFIX


def main(options: Namespace) -> None:
    run = load_artifact(options)
    entry = entry_point(run.manifest, options.function)
    variant, inputs = entry.variants[0], given_inputs(entry, options)
    if missing := [f"{spec.name}: {described(spec)}" for spec in variant.inputs if spec.name not in inputs]:
        raise InputError(f"'{entry.name}' also needs {', '.join(missing)}")
    written = [variant.inputs[place].name for place in variant.mutated_inputs]
    if options.output:
        values.check_output_name(options.output, [*(spec.name for spec in variant.outputs), *written])

    results = run[entry.name].by_name(inputs) | {name + NEXT_SUFFIX: inputs[name] for name in written}
    if options.output:
        values.write(options.output, results)
        return
    for name, result in results.items():
        array = np.asarray(result)
        print(f"{name}: {array.dtype}{list(array.shape)}\n{array}")
