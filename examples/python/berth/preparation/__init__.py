"""Turns text into token rows. The modules, in the order in which data passes through them:

command           `berth prepare`
options           the flags that it shares with the other commands
model             finds a checkpoint, or an adapter and its base
conversion        takes a file's records through the steps from here to `output`
files             reads a file's records
shapes            turns a record into chats or texts
messages          gives a chat's messages the form that templates expect
image_sources     gives each image a placeholder in a message
unread            refuses a record with part of its prompt under another key
answer_spans      renders a chat, and finds the assistant's spans
tokens            turns a chat or a text into ids and a loss mask
windows           tokenizes a long text a piece at a time
images            resizes images, expands their tokens, and writes their files
bit_depth         converts an image of more than 8 bits to 8
rows              truncates sequences, and adds the record's other keys
prompts           the same for generation, and its tokens back to text
decoding          finds the answer and the reasoning in a completion's tokens
workers           shares the records among processes
output            splits the rows into training and evaluation sets, and writes them
tokenizer_folder  writes the tokenizer that made them beside them
atomic            replaces a file whole or not at all
report            errors and warnings
"""
