"""One module for each of the vendor's operators: a `Request` goes in, and `Rows` come out.

`fusion` trains and takes most calls, `inference` decodes, and `sparse` is for DeepSeek-V4.
"""
