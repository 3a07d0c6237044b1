"""Sites whose call looks its keys up, and so needs no copy of them.

indexed     finds the keys that a program takes from a tensor by their indices
origins     follows such a copy back to that tensor
pools       arranges it as pages and slots
scores      takes the masks out of a score
tables      has the graph work out the slots
"""
