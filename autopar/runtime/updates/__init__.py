"""What an optimizer's step does beyond elementwise operators: matrix work, compiled functions and quantized state.

With a matrix optimizer, such as Muon, Shampoo or SOAP, every rank runs the optimizer's own Python code. Its products
and factorizations, and whatever follows from them, are only recorded (`recorder.py`), as one job for each matrix
(`jobs.py`). At the end of the step, or when Python reads a value, each job goes to one rank (`assignment.py`), and all
ranks run theirs at once (`execution.py`).
"""
