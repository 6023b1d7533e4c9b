"""FP8 formats and the rules that turn a tensor's magnitude into a scale."""

import torch

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)

# Under any larger scale a subnormal input rounds to a zero code, so targets that flush subnormals agree with eager.
MIN_SCALE = 2.0**-109
