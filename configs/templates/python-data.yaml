# Python for data work: pandas, matplotlib and Pillow, imported before the snapshot.
tag: python-data
memory: 1GiB
packages: [python3-pandas, python3-matplotlib, python3-pil]
warm: |
  import matplotlib.pyplot as plt
  import pandas as pd
  import PIL.Image

  # The first chart and the first table load fonts and more modules. Children inherit those.
  def rehearse():
      import io

      table = pd.read_csv(io.StringIO("kind,size\na,1\nb,2\na,3"))
      totals = table.groupby("kind").sum()
      repr(table.describe()), table.to_html()
      figure, axes = plt.subplots()
      totals.plot.bar(ax=axes, title="Sizes")
      axes.plot([0, 1])
      figure.savefig(io.BytesIO(), format="png", bbox_inches="tight")
      plt.close(figure)

  rehearse()
  del rehearse
