"""Between a user's Python functions and compiled code: tracing them, telling them apart, and compiling them.

JAX keys its caches on a function's identity, so it does not notice when a global, an array or an attribute that the
function reads has changed. Every host call therefore starts with `snapshot.freeze`, which traces the user's functions
anew and replaces each by a `Program`. Programs are equal when they compute the same thing, so compiled code is used
again exactly when it still applies.
"""
