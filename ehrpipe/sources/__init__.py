"""From a delivery to typed rows, in partitions of subjects. A command goes through these steps.

listing.py              what the delivery holds, as the parts that `parts.py` defines
binding.py              which parts and columns the mapping means
databases/extraction.py a local copy of each part that is no local file
reading.py              each table's cells, typed by `cells/row_reader.py`, stored by `buckets.py`
"""
