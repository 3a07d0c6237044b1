"""Says what was fused, what was not, and why.

explain     runs a model under an `observer`, and leaves it `untouched`
observer    a Dynamo back end that notes the `sites`, the graph `breaks`, and their `places`
flow        follows scores at run time, to find the sites that no one graph holds
features    a Spec in plain words; `formula` and `picture` are its score and its mask
report      the result, whose `summary` is shown as `text` or as a `page`
"""
