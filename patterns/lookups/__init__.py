"""Sites whose call looks its keys up, and so needs no copy of them.

indexed     finds the keys that a program takes from a tensor by their indices
chosen      finds those that its mask leaves, from `listings` of indices and `bands`, as `runs`
origins     follows a copy of keys back to the tensor that it was taken from
pools       arranges that tensor as pages and slots
scores      takes the masks out of a score
tables      has the graph work out the slots
"""
