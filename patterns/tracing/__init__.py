"""Records a Dynamo graph as pure ATen values.

names           tells from the names of its calls whether a graph is worth tracing
trace           runs it on fake tensors
recorder        turns the operators that run into values
library_calls   spells out PyTorch's own attention calls
by_hand         spells out products that are written as a multiplication and a sum
"""
