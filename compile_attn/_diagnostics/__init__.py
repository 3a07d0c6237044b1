"""`explain`: a model and its inputs go in, and a `Report` of what was fused, and why, comes out.

Read in this order:

    explain     runs the model once under an `observer`, and leaves it `untouched`
    observer    a Dynamo back end that collects the `sites`, the graph `breaks` and their `places`
    flow        follows scores at run time, to find the sites that span several graphs
    features    a Spec in plain words; `formula` prints its score, and `picture` samples its mask
    findings    the records that all of those fill in
    summary     selects and orders them, for the terminal (`text`) or for HTML (`page`)
    report      the public class, which shows the findings and saves them
"""
