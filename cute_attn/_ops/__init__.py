"""The ops that csrc/api defines, completed with what torch's machinery needs of them."""
