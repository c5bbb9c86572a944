"""The parts of prepare.py, in the order in which data passes through them.

model       a checkpoint, or an adapter and its base, is found
conversion  a file's records go through the steps from here to `workers`
files       a file's bytes become records
shapes      a record becomes chats or texts
messages    a chat's messages get the form that templates expect
placement   each image gets its place in a message
unread      no part of a question is left behind in another key
answers     a chat is rendered, and its answers are found in the result
tokens      a chat or a text becomes ids and labels
windows     a long text is tokenized a piece at a time
pictures    images are resized, and get their tokens and their files
greys       an image of more than 8 bits is brought to 8
rows        the tokens are fitted to the length, and get the record's other keys
prompts     the same for generation, and its tokens back to text
workers     the records are shared among processes for all those steps
output      the rows are split between training and evaluation, and written
companions  the tokenizer that made them is written beside them
replacing   a file is written whole or not at all
report      what the user is told on the way
"""
