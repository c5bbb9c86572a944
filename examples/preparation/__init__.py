"""The parts of prepare.py, in the order in which data passes through them.

files     a file's bytes become records
shapes    a record becomes chats or texts
messages  a chat's messages get the form that templates expect
answers   a chat is rendered, and its answers are found in the result
tokens    a chat or a text becomes ids and labels
rows      these are fitted to the length, and get the record's other keys
output    the rows are split between training and evaluation, and written
report    what the user is told on the way
"""
