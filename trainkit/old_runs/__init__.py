"""All that reads what earlier releases stored in another form. It gives today's form.

Format 1 began with a run.json of options and a data identity. Later releases added optional files and keys to it.
runs.py serves the core, datasets.py the readers of `--data`, and tasks.py the tasks.
"""
