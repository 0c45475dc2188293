"""A code interpreter: give it data and a model's code, and get back a table and a chart.

python chart.py [PNG]
"""

import sys
from pathlib import Path

from forkd import Sandbox

SALES = """\
month,region,units
1,north,12
1,south,7
2,north,15
2,south,11
3,north,14
3,south,19
"""

# What a model might write, asked how the regions compare.
CODE = """
import matplotlib.pyplot as plt
import pandas as pd

sales = pd.read_csv("/data/sales.csv")
print(f"read {len(sales)} rows")
sales.pivot(index="month", columns="region", values="units").plot(title="Units sold")
plt.show()
sales.groupby("region")[["units"]].sum()
"""


def main(target: Path) -> None:
    # The template is built at its first use, with pandas and matplotlib already imported.
    with Sandbox("python-data", timeout=120) as sb:
        sb.files.write("/data/sales.csv", SALES)
        reply = sb.run_code(CODE, on_stdout=sys.stdout.write)
    if reply.error:
        sys.exit(reply.traceback or reply.error)
    for output in reply.outputs:
        if output.png:
            target.write_bytes(output.png)
            print(f"wrote {target}")
        elif output.html:
            print(output.text)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "chart.png"))
