"""Says what was fused, what was not, and why.

explain     runs a model under an `observer`, and leaves it `untouched`
observer    a Dynamo back end that notes each site and each graph break
flow        follows scores at run time, to find the sites that no one graph holds
features    a Spec in plain words; `formula` and `picture` are its score and its mask
report      the result, which `text` and `page` show
"""
