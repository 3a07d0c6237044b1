"""The second stage: a `Trace` goes in, and a `Site` or a `Refusal` for each attention comes out.

Read in this order:

    candidates    finds the matmuls in which attention may end
    recognise     checks that fusing one is safe, and lists the ways to do it
    reading       turns a candidate into the parts of a site
    weights       reads the formula of the weights as softmaxes
    products      reads a sum of products as one
    sharing       finds other uses of the weights
    statistics    finds other uses of the row sums
    maxima        finds the maxima of the scores that are logged
    near_misses   says what is in the way of a softmax that is not fused
    culprits      finds the step to blame, if the rules see the whole site
"""
