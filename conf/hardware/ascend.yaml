# MindSpore on Ascend cards, data parallel with `devices` or under msrun. `device: cpu` runs the same code on a CPU.
strategy: mindspore
device: npu
