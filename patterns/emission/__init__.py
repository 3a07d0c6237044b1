"""Writes a site into the Dynamo graph.

emit           replaces the site with the results of its parts
calls          writes one part as a call of the operator
operands       prepares its queries, keys and values
block_biases   turns some biases into more features of those
binding        restates its formulas over the leaves of a Spec
arguments      numbers the tensors and sizes that they read
bits           keeps a dense mask for backward
ranges         checks the indices that a call takes over
in_graph       computes small formulas with ordinary nodes
arrange        takes views between the program's axes and the operator's
builder        adds the nodes, all or none
dead_code      removes those that they replace
"""
