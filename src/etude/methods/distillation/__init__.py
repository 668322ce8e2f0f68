"""Methods in which a teacher says what to do in the states that the model itself reaches.

They need no success in order to learn. Unless a reward is mixed in, they fit given targets, and so are not
held to `optim.max_kl`.
"""
