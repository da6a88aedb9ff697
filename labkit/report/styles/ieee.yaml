# IEEEtran sets two columns of 21 pc, 1 pc apart, and captions and tables in 8 pt Times.
# The widths are rounded down, so that a figure never overfills its line.
font: STIXGeneral
font_size: 8
table_font_size: 8
column_in: 3.486
page_in: 7.139
