# acmart's sigconf format has margins of 54 pt on 8.5 in paper, 2 pc between the columns, and 9 pt text.
# The widths are rounded down, so that a figure never overfills its line.
font: STIXGeneral
font_size: 8
table_font_size: 8
column_in: 3.336
page_in: 7.005
