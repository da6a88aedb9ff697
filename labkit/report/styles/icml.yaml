# ICML's style file sets a text width of 6.75 in, 0.25 in between the columns, and 10 pt Times.
font: STIXGeneral
font_size: 8
table_font_size: 8
column_in: 3.25
page_in: 6.75
