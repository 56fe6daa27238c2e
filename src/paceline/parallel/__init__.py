"""DataParallel on resident replicas. It builds on `replay`, and imports no other package.

A call goes from `wrapper` or `functional` to the module's `crew`. That runs it on `workers`: as
written (`written`), or through a replay `region` with a tape for each replica.
"""
