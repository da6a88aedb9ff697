# NeurIPS has one column. Its style file sets a text width of 5.5 in, and 10 pt Times.
font: STIXGeneral
font_size: 8
table_font_size: 8
column_in: 5.5
page_in: 5.5
