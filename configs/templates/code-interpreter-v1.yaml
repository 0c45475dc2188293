# What E2B's code interpreter starts by default: IPython's syntax, pandas, matplotlib, Pillow and Node.js.
tag: code-interpreter-v1
memory: 1GiB
packages: [jq, nodejs, npm, python3-ipython, python3-matplotlib, python3-pandas, python3-pil, python3-requests, python3-scipy]
env:
  NPM_CONFIG_UPDATE_NOTIFIER: "false"
run:
  - mkdir -p /code && find /code /usr/local -type d -exec chmod a+rwx {} +
# The first chart and the first table load fonts and more modules. Children inherit those.
warm: |
  def rehearse():
      import io

      import IPython.core.interactiveshell
      import matplotlib.pyplot as plt
      import pandas
      import PIL.Image

      pandas.DataFrame({"a": [1]}).to_html()
      plt.plot([0, 1])
      plt.savefig(io.BytesIO(), format="png", bbox_inches="tight")
      plt.close()

  rehearse()
  del rehearse
