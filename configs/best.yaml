# The highest served speed-up that we know how to get in the time.
#   dflash-jax train best --target MODEL --out runs/mine --minutes 30
#
# Its settings depend on the target and may change between releases. The log lists them, and the run
# stores them. Any that you give replace them.
train:
  best: true
