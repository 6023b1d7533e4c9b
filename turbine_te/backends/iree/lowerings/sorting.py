"""Sorting. IREE's own takes quadratic time, and overflows the stack on a long or dynamic axis."""

import math
from functools import partial

import torch
from torch import Tensor

from turbine_te.backends.iree.lowerings.routines import routine
from turbine_te.backends.iree.syntax import element_type
from turbine_te.backends.rules.sorting import top
from turbine_te.dynamo.decompositions.tools import example_of
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten
_FEW = 128  # up to so many are selected in one pass, without sorting the rest


def _order(keys: Tensor, k: int, descending: bool) -> Tensor:
    keys = (-keys if keys.is_floating_point() else ~keys) if descending else keys
    rows, length = math.prod(keys.shape[:-1]), keys.shape[-1]
    if 0 < (static(k) or 0) <= _FEW:
        result = example_of(torch.empty, (rows, k), dtype=torch.int64)
        return routine(_select(keys.dtype, int(k)), keys.reshape(rows, length), result=result).reshape(
            *keys.shape[:-1], k
        )
    result = example_of(torch.empty, (rows, 2 * length), dtype=torch.int64)
    found = routine(_merge_sort(keys.dtype), keys.reshape(rows, length), result=result)
    return found.narrow(1, 0, k).reshape(*keys.shape[:-1], k)


def _select(dtype: torch.dtype, k: int) -> str:
    """Each workgroup keeps the positions of one row's k least keys in order, and inserts each key that beats one."""
    key, below = element_type(dtype), "arith.cmpf olt" if dtype.is_floating_point else "arith.cmpi slt"
    keys, order = f"memref<?x?x{key}>", f"memref<?x{k}xi64>"
    return f"""
stream.executable private @select_least {{
  stream.executable.export public @select_{k}_{key} workgroups(%count: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %count, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @select_{k}_{key}(%rows: index, %length: index, %keys_in: !stream.binding, %order_out: !stream.binding) {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %k = arith.constant {k} : index
      %last = arith.constant {k - 1} : index
      %unset = arith.constant {"0.0" if dtype.is_floating_point else 0} : {key}
      %keys = stream.binding.subspan %keys_in[%zero] : !stream.binding -> {keys}{{%rows, %length}}
      %order = stream.binding.subspan %order_out[%zero] : !stream.binding -> {order}{{%rows}}
      %row = stream.dispatch.workgroup.id[0] : index
      %end = scf.for %place = %zero to %length step %one iter_args(%worst = %unset) -> {key} {{
        %key = memref.load %keys[%row, %place] : {keys}
        %has_room = arith.cmpi slt, %place, %k : index
        %is_better = {below}, %key, %worst : {key}
        %enters = arith.ori %has_room, %is_better : i1
        %new_worst = scf.if %enters -> {key} {{
          %free = arith.minsi %place, %last : index
          %own = arith.index_cast %place : index to i64
          memref.store %own, %order[%row, %free] : {order}
          %slot = scf.while (%at = %free) : (index) -> index {{
            %unbounded = arith.subi %at, %one : index
            %before = arith.maxsi %unbounded, %zero : index
            %other = memref.load %order[%row, %before] : {order}
            %other_index = arith.index_cast %other : i64 to index
            %other_key = memref.load %keys[%row, %other_index] : {keys}
            %passes = {below}, %key, %other_key : {key}
            scf.condition(%passes) %at : index
          }} do {{
          ^swap(%at: index):
            %before = arith.subi %at, %one : index
            %other = memref.load %order[%row, %before] : {order}
            memref.store %other, %order[%row, %at] : {order}
            memref.store %own, %order[%row, %before] : {order}
            scf.yield %before : index
          }}
          %kept = memref.load %order[%row, %free] : {order}
          %kept_index = arith.index_cast %kept : i64 to index
          %kept_key = memref.load %keys[%row, %kept_index] : {keys}
          scf.yield %kept_key : {key}
        }} else {{
          scf.yield %worst : {key}
        }}
        scf.yield %new_worst : {key}
      }}
      return
    }}
  }}
}}
util.func @select(%keys: tensor<?x?x{key}>) -> tensor<?x{k}xi64> {{
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %rows = tensor.dim %keys, %zero : tensor<?x?x{key}>
  %length = tensor.dim %keys, %one : tensor<?x?x{key}>
  %order = flow.dispatch @select_least::@select_{k}_{key}[%rows](%rows, %length, %keys)
      : (index, index, tensor<?x?x{key}>{{%rows, %length}}) -> tensor<?x{k}xi64>{{%rows}}
  util.return %order : tensor<?x{k}xi64>
}}"""


def _merge_sort(dtype: torch.dtype) -> str:
    """Each workgroup sorts the positions of one row into the first half of its result. The rest is scratch."""
    key, at_most = element_type(dtype), "arith.cmpf ole" if dtype.is_floating_point else "arith.cmpi sle"
    keys, order = f"memref<?x?x{key}>", "memref<?x?xi64>"
    return f"""
stream.executable private @merge_sort {{
  stream.executable.export public @sort_{key} workgroups(%count: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %count, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @sort_{key}(%rows: index, %length: index, %keys_in: !stream.binding, %order_out: !stream.binding) {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %last = arith.subi %length, %one : index
      %both = arith.addi %length, %length : index
      %keys = stream.binding.subspan %keys_in[%zero] : !stream.binding -> {keys}{{%rows, %length}}
      %order = stream.binding.subspan %order_out[%zero] : !stream.binding -> {order}{{%rows, %both}}
      %row = stream.dispatch.workgroup.id[0] : index
      scf.for %place = %zero to %length step %one {{
        %own = arith.index_cast %place : index to i64
        memref.store %own, %order[%row, %place] : {order}
      }}
      %widest = scf.while (%width = %one) : (index) -> index {{
        %goes_on = arith.cmpi slt, %width, %length : index
        scf.condition(%goes_on) %width : index
      }} do {{
      ^merge_runs(%width: index):
        %pair = arith.addi %width, %width : index
        scf.for %start = %zero to %length step %pair {{
          %unbounded_middle = arith.addi %start, %width : index
          %unbounded_end = arith.addi %start, %pair : index
          %middle = arith.minsi %unbounded_middle, %length : index
          %end = arith.minsi %unbounded_end, %length : index
          %ends:2 = scf.for %place = %start to %end step %one
              iter_args(%left = %start, %right = %middle) -> (index, index) {{
            %left_place = arith.minsi %left, %last : index
            %right_place = arith.minsi %right, %last : index
            %first = memref.load %order[%row, %left_place] : {order}
            %second = memref.load %order[%row, %right_place] : {order}
            %first_index = arith.index_cast %first : i64 to index
            %second_index = arith.index_cast %second : i64 to index
            %first_key = memref.load %keys[%row, %first_index] : {keys}
            %second_key = memref.load %keys[%row, %second_index] : {keys}
            %is_ordered = {at_most}, %first_key, %second_key : {key}
            %has_left = arith.cmpi slt, %left, %middle : index
            %lacks_right = arith.cmpi sge, %right, %end : index
            %prefers_left = arith.ori %is_ordered, %lacks_right : i1
            %takes_left = arith.andi %has_left, %prefers_left : i1
            %taken = arith.select %takes_left, %first, %second : i64
            %scratch = arith.addi %place, %length : index
            memref.store %taken, %order[%row, %scratch] : {order}
            %left_step = arith.select %takes_left, %one, %zero : index
            %right_step = arith.subi %one, %left_step : index
            %next_left = arith.addi %left, %left_step : index
            %next_right = arith.addi %right, %right_step : index
            scf.yield %next_left, %next_right : index, index
          }}
        }}
        scf.for %place = %zero to %length step %one {{
          %scratch = arith.addi %place, %length : index
          %merged = memref.load %order[%row, %scratch] : {order}
          memref.store %merged, %order[%row, %place] : {order}
        }}
        scf.yield %pair : index
      }}
      return
    }}
  }}
}}
util.func @sort(%keys: tensor<?x?x{key}>) -> tensor<?x?xi64> {{
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %rows = tensor.dim %keys, %zero : tensor<?x?x{key}>
  %length = tensor.dim %keys, %one : tensor<?x?x{key}>
  %both = arith.addi %length, %length : index
  %order = flow.dispatch @merge_sort::@sort_{key}[%rows](%rows, %length, %keys)
      : (index, index, tensor<?x?x{key}>{{%rows, %length}}) -> tensor<?x?xi64>{{%rows, %both}}
  util.return %order : tensor<?x?xi64>
}}"""


RULES: Rules = {aten.topk.default: partial(top, _order)}
