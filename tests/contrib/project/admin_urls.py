from django.contrib import admin
from django.urls import path

from stowq.contrib.django_admin.admin import register

own = admin.AdminSite("own")
register(own)
urlpatterns = [path("admin/", admin.site.urls), path("own/", own.urls)]
